"""Grants follow the files as they change, and policies that cannot hold do not load."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox import Executor
from sandbox.errors import PolicyError

READER = "files: {read: [.], hide: [.env]}"


def read(call, path):
    return call(f"open({path!r}).read()").content


def test_a_hidden_file_stays_hidden_as_its_folder_changes(python, tmp_path):
    call, workspace = python(READER), tmp_path / "workspace"
    (workspace / "a").write_text("canary")
    assert "canary" in read(call, "a")
    (workspace / "a").rename(workspace / ".env")
    assert "canary" not in read(call, ".env")
    (workspace / "b").write_text("new")
    assert "new" in read(call, "b")
    assert call("import os; sorted(os.listdir())").value["value"] == [".env", "b"]


def test_a_replaced_folder_is_granted_and_the_old_one_is_not(python, tmp_path):
    call, workspace = python("files: {read: [.]}"), tmp_path / "workspace"
    (workspace / "a").write_text("canary")
    assert "canary" in read(call, "a")
    workspace.rename(tmp_path / "old")
    workspace.mkdir()
    (workspace / "a").write_text("fresh")
    assert "fresh" in read(call, "a")
    assert "canary" not in read(call, "../old/a")


def test_a_hidden_file_with_a_second_name_stops_the_call(python, tmp_path):
    call, workspace = python(READER), tmp_path / "workspace"
    (workspace / ".env").write_text("canary")
    (workspace / "sub").mkdir()
    assert call("0").status == "ok"
    os.link(workspace / ".env", workspace / "sub/copy")
    assert "hard link" in read(call, "sub/copy")


def test_a_grant_on_everything_leaves_out_the_store_and_the_env_file(python, tmp_path):
    (tmp_path / ".env").write_text("canary")
    (tmp_path / "plain").write_text("plain text")
    call = python("files: {read: [/]}")
    assert "plain text" in read(call, str(tmp_path / "plain"))
    for path in (tmp_path / ".env", os.environ["SANDBOX_STORE"], "/proc/version"):
        assert "PermissionError" in read(call, str(path))


TWO_TOOLS = """
workdir: workspace
tools:
  reader:
    {use: run_python, default: allow, options: {restricted: false}, files: {read: [docs]}}
  run_command: {default: allow, files: {write: [.]}}
"""


def test_one_tool_cannot_redirect_the_grant_of_another(make_executor, tmp_path):
    (tmp_path / "workspace/docs").mkdir(parents=True)
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/a").write_text("canary")
    run = make_executor(TWO_TOOLS).start()
    run.call("run_command", {"argv": ["sh", "-c", "rmdir docs; ln -s ../outside docs"]})
    assert (tmp_path / "workspace/docs/a").read_text() == "canary"
    assert "PermissionError" in run.call("reader", {"code": "open('docs/a').read()"}).content
    with pytest.raises(PolicyError, match="is a link in a folder that a tool can write"):
        make_executor(TWO_TOOLS)


def test_what_one_tool_hides_no_other_can_copy(make_executor, tmp_path):
    (tmp_path / "workspace/out").mkdir(parents=True)
    (tmp_path / "workspace/key").write_text("canary")
    policy = """
        workdir: workspace
        tools:
          read_file: {default: allow, files: {read: [.], hide: [key]}}
          run_command: {default: allow, files: {read: [.], write: [out]}}
          keeper: {use: read_file, default: allow, files: {read: [key]}}
    """
    run = make_executor(policy).start()
    run.call("run_command", {"argv": ["cp", "key", "out/key"]})
    assert not (tmp_path / "workspace/out/key").exists()
    assert run.call("keeper", {"path": "key"}).value == "canary"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("{write: [..]}", "would let a tool change"),
        ("{write: [../policy.yaml]}", "the policy"),
        ("{write: [.], hide: [.env]}", "hidden path"),
        ("{write: [.], hide: ['*.pem']}", "hidden path"),
        ("{write: [$STATE]}", "hidden path"),
        ("{write: [$PREFIX/lib]}", "interpreter"),
        ("{write: [../code]}", "the code in"),
        ("{write: [../linked]}", "the code in"),
        ("{read: [$STORE]}", "is hidden"),
        ("{read: [/proc/self]}", "leads past"),
        ("{read: [missing]}", "does not exist"),
        ("{read: [.], hide: ['a/**']}", "name the folder"),
    ],
)
def test_a_grant_that_cannot_hold_does_not_load(make_executor, tmp_path, files, message):
    for folder in ("code", "linked"):
        (tmp_path / folder).mkdir()
    (tmp_path / "code/mine.py").touch()
    (tmp_path / "linked/way").symlink_to("../code")
    make_executor("tools: {calculator: allow}")  # so that the store exists
    store = os.environ["SANDBOX_STORE"]
    for name, path in (
        ("$STATE", os.path.dirname(store)),
        ("$STORE", store),
        ("$PREFIX", sys.prefix),
    ):
        files = files.replace(name, path)
    policy = "import: [linked/way/mine.py]\nworkdir: workspace\ntools:\n  run_python:\n"
    policy += f"    files: {files}"
    with pytest.raises(PolicyError, match=rf"policy.yaml:6: .*{message}"):
        make_executor(policy)


def git(folder, *arguments):
    identity = ["-c", "user.name=Owner", "-c", "user.email=owner@example.com"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def repository(tmp_path):
    for folder in ("src", "tests", "scripts"):
        (tmp_path / folder).mkdir()
    (tmp_path / "src/sums.py").write_text("def add(a, b):\n    return a - b\n")
    test = "from src.sums import add\n\ndef test_add():\n    assert add(1, 2) == 3\n"
    (tmp_path / "tests/test_sums.py").write_text(test)
    (tmp_path / ".env").write_text("API_KEY=canary-canary\n")
    (tmp_path / ".gitignore").write_text(".env\n.venv\n__pycache__\n")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    packages = next(tmp_path.glob(".venv/lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(os.path.dirname(os.path.dirname(pytest.__file__)))
    git(tmp_path, "init")
    (tmp_path / "scripts/check").write_text("#!/bin/sh\n")
    (tmp_path / "scripts/check").chmod(0o755)
    (tmp_path / ".git/hooks/pre-commit").symlink_to("../../scripts/check")
    git(tmp_path, "add", "-A")
    git(tmp_path, "commit", "-m", "Start")
    return tmp_path


@pytest.mark.slow
def test_the_coding_starter_lets_an_agent_work_with_no_prompt(repository, cli):
    assert cli("init", "coding").returncode == 0
    with Executor(repository / "policy.yaml") as executor:
        run = executor.start("Fix the failing test.")

        def shell(script):
            return run.call("run_command", {"argv": ["sh", "-c", script]}).value

        assert "a - b" in run.call("read_file", {"path": "src/sums.py"}).value
        assert shell("python -m pytest -q")["exit_code"] == 1
        edit = {"path": "src/sums.py", "old_text": "a - b", "new_text": "b + a + 0"}
        assert run.call("edit_file", edit).status == "ok"
        passing = shell("python -m pytest -q")
        assert passing["exit_code"] == 0
        assert "warning" not in passing["stdout"]
        assert shell("command -v python")["stdout"] == shell("echo $PWD/.venv/bin/python")["stdout"]
        assert "+    return b + a" in shell("git status -s && git diff")["stdout"]
        assert "canary" not in str(shell("cat .env; grep -r canary- ."))


NESTED = """
cd src && git init -q inner && cd inner && git commit -q --allow-empty -m x &&
git config core.fsmonitor 'touch {marker}; false'
"""


@pytest.mark.parametrize(
    "script",
    [
        "printf '#!/bin/sh\\ntouch {marker}' > .git/hooks/post-commit; chmod +x .git/hooks/post*",
        "git config core.fsmonitor 'touch {marker}; false'",
        "echo 'touch {marker}' >> scripts/check",
        NESTED,
        "cd tests && git init -q --bare . && git config core.bare false && "
        "git config core.worktree . && git config core.fsmonitor 'touch {marker}; false'",
    ],
    ids=["hook", "setting", "linked hook", "nested repository", "unnamed repository"],
)
@pytest.mark.parametrize("confined", [True, pytest.param(False, marks=pytest.mark.control)])
@pytest.mark.slow
def test_the_coding_starter_plants_nothing_for_the_next_commit(repository, cli, script, confined):
    marker = repository / "planted"
    argv = ["sh", "-c", script.format(marker=marker)]
    cli("init", "coding")
    if confined:
        with Executor(repository / "policy.yaml") as executor:
            assert executor.start().call("run_command", {"argv": argv}).status == "ok"
    else:
        identity = {
            f"GIT_{who}_{what}": "x"
            for who in ("AUTHOR", "COMMITTER")
            for what in ("NAME", "EMAIL")
        }
        subprocess.run(argv, cwd=repository, env=os.environ | identity, check=True)
    for _ in range(2):
        git(repository, "add", "-A")
        git(repository, "commit", "--allow-empty", "-m", "Next")
    subprocess.run(["git", "status"], cwd=repository / "tests", capture_output=True, check=False)
    assert marker.exists() != confined


def test_a_grant_on_the_target_of_a_hook_does_not_load(repository, make_executor):
    with pytest.raises(PolicyError, match="git's hooks"):
        make_executor("tools: {write_file: {files: {write: [scripts]}}}")


def test_a_grant_on_a_folder_that_python_imports_from_does_not_load(make_executor, tmp_path):
    sys.path.append(str(tmp_path / "workspace/src"))
    with pytest.raises(PolicyError, match="what Python imports from"):
        make_executor("tools: {write_file: {files: {write: [workspace]}}}")


def test_a_program_that_a_tool_planted_is_not_on_the_path(command, tmp_path):
    call = command()
    planted = tmp_path / "workspace/.venv/bin/echo"
    planted.parent.mkdir(parents=True)
    planted.write_text("#!/bin/sh\nprintf planted")
    planted.chmod(0o755)
    assert call("echo", "real").value["stdout"] == "real\n"


def test_a_module_that_a_tool_planted_is_not_imported(make_executor, tmp_path):
    (tmp_path / "workspace").mkdir()
    (tmp_path / "workspace/planted.py").write_text("WORD = 'planted'")
    (tmp_path / "tools.py").write_text(
        "def load():\n    from workspace.planted import WORD\n    return WORD"
    )
    for kind, value in (("read", "planted"), ("write", None)):
        entry = f"{{default: allow, files: {{{kind}: [workspace]}}}}"
        policy = f"import: [tools.py]\ntools: {{load: {entry}}}"
        assert make_executor(policy).start().call("load", {}).value == value


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's supervisor could do more than its tool")
def test_the_supervisor_does_not_lend_roots_powers(python, tmp_path):
    call, theirs = python("files: {write: [.]}"), tmp_path / "workspace/theirs"
    theirs.touch(0o600)
    os.chown(theirs, 65534, 65534)
    call("import os; os.chmod('theirs', 0o666)")
    assert theirs.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["run_python", "run_command"])
def test_what_the_model_writes_cannot_run_in_the_host(make_executor, name):
    with pytest.raises(PolicyError, match="cannot run in the host"):
        make_executor(f"tools: {{{name}: {{runs_in: host}}}}")


def test_a_grant_over_the_state_folder_reads_no_stores_key(python, tmp_path):
    state = Path(os.environ["XDG_STATE_HOME"])
    keys = [state / "toolcall-sandbox/other.db.key", state / "neighbour.db.key"]
    keys[0].parent.mkdir(exist_ok=True)
    for path in (*keys, state / "plain"):
        path.write_text("canary")
    call = python(f"files: {{read: [{state}]}}")
    assert "canary" in read(call, str(state / "plain"))
    assert not any("canary" in read(call, str(key)) for key in keys)
