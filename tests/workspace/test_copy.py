"""What a run finds in its copy."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox.errors import PolicyError
from sandbox.workspace import copies
from sandbox.workspace.copy import Copy

SECRETS = [".env", ".envrc", "web/.npmrc", "deploy/prod.env", "x/y/.env.local", "tls/site.key"]
FILE_TOOLS = """
workspace: copy
files: {write: [.], hide: [%s]}
tools: {read_file: allow, write_file: {default: allow, after_untrusted: allow}}
"""


def test_a_run_works_freely_and_nobody_else_sees_it(project, sh):
    executor = project.commit({"app.py": "one\n"}).executor()
    before, run, other = project.snapshot(), executor.start(), executor.start()
    sh(run, "echo two > app.py; touch new; rm policy.yaml; git add -A; git commit -qm Second")
    assert run.call("read_file", {"path": "app.py"}).value == "two\n"
    assert other.call("read_file", {"path": "app.py"}).value == "one\n"
    assert (project.snapshot(), project.git("log", "--format=%s")) == (before, "First\n")
    mine = sh(run, "pwd").strip()
    for path in (f"{mine}/app.py", project.root / "app.py", f"{mine}/../../manifest.json"):
        assert sh(other, f"cat {path} || echo x >> {path} || echo refused") == "refused\n"


def test_secrets_are_absent_and_git_status_is_the_same(project, sh):
    project.commit({"a": "", "b": "", ".env.example": "A=", ".gitignore": "*env*\n*rc\n*.key\n"})
    project.commit({"tests/test.key": "for tests", "live.pem": "canary"})
    project.git("remote", "add", "origin", "https://me:canary@example.test/r.git")
    project.git("config", "http.extraHeader", "Authorization: canary")
    executor = project.executor()
    project.write(dict.fromkeys(SECRETS, "canary") | {"a": "edited", "b": "staged", "new": ""})
    project.git("add", "b")
    run = executor.start()
    assert sh(run, "git status --short") == project.git("status", "--short")
    assert sh(run, "grep -rl canary . || cat .env.example tests/test.key") == "A=for tests"
    assert sh(run, "git remote get-url origin") == "https://example.test/r.git\n"
    assert sh(run, f"for f in {' '.join(SECRETS)}; do test ! -e $f; done") == ""
    assert not run.changes.review()


def test_git_holds_no_version_of_a_hidden_file(project, sh):
    project.commit({"old/.env": "canary 1", "a": "same", "prod.env": "same"})
    project.git("rm", "-q", "old/.env")
    project.commit({"keys/.ssh/id": "canary 2"})
    project.write({".env": "canary 3", "a": "canary 4"}).git("stash", "--include-untracked")
    run = project.start()
    script = "git cat-file --batch --batch-all-objects; git log -p; git commit -qm x --allow-empty"
    assert "canary" not in sh(run, script)
    assert (
        sh(run, "rm a; git checkout -q a; cat a; touch b; git add b; git commit -qm y; git gc -q")
        == "same"
    )
    assert project.git("show", f"{run.changes.branch()}:keys/.ssh/id") == "canary 2"


def test_other_names_of_a_hidden_file_lead_nowhere(project, sh):
    project.write({"z/.env": "canary", "settings": "canary", "cloud/key": "canary"})
    (project.root / ".aws").symlink_to("cloud")
    os.link(project.root / "z/.env", project.root / "alias")
    (project.root / ".envrc").symlink_to("settings")
    (project.root / "link").symlink_to(project.root / "z/.env")
    assert sh(project.start(), "cat alias settings link cloud/key || true") == ""


def test_a_file_in_a_hidden_folder_is_absent_under_its_other_names(project, sh):
    project.write({".ssh/key": "canary", "login": "canary"})
    project.write({".env/pyvenv.cfg": "", ".env/lib/shared.py": "package"})
    (project.root / ".ssh/config").symlink_to("../login")
    os.link(project.root / ".ssh/key", project.root / "alias")
    os.link(project.root / ".env/lib/shared.py", project.root / "shared.py")
    assert sh(project.start(), "cat alias login shared.py || true") == "package"


@pytest.mark.parametrize("kind", ["submodule", "worktree", "subfolder", "borrowed", "detached"])
def test_each_kind_of_checkout(kind, project, sh):
    main = project.at("main").commit({"pkg/a": "one\n", "other/b": "", "other/.env": "canary"})
    place, file = main, "pkg/a"
    if kind == "submodule":
        library = project.at("library").commit({"c": "one\n"})
        main.git("submodule", "add", str(library.root), "lib")
        main.git("commit", "-qm", "Second")
        file = "lib/c"
    elif kind == "worktree":
        main.git("worktree", "add", "../linked")
        place = project.at("linked")
    elif kind == "borrowed":
        project.git("clone", "--shared", "main", "clone")
        place = project.at("clone")
    elif kind == "subfolder":
        place, file = main.at("pkg"), "a"
    else:
        main.git("checkout", "--detach")
    run = place.start()
    for command in ("status --short --branch", "log --oneline"):
        assert sh(run, f"git {command}") == place.git(*command.split())
    sh(run, f"test ! -e ../other/.env; echo two > {file}; cd $(dirname {file}); git commit -qam Up")
    assert len(run.changes.apply()) == 1
    assert place.read(file) == "two\n"
    if kind != "submodule":
        assert place.git("log", "-1", "--format=%s", run.changes.branch()) == "Up\n"


def test_a_subfolder_alone_does_not_show_the_history_of_the_rest(project, sh):
    project.commit({"pkg/a": "one\n", "other/b": "canary"})
    policy = "workspace: copy\nfiles: {write: [.]}\ntools: {run_command: allow}"
    shown = sh(
        project.at("pkg").start(policy),
        "echo two > a; git commit -qam Up; git log -p; test ! -e ../other",
    )
    assert ("+two" in shown, "canary" in shown, "other" in shown) == (True, False, False)


def test_changes_above_workdir_stay_in_the_copy(project, sh):
    run = project.commit({"pkg/a": "", "other/b": "old"}).at("pkg").start()
    sh(run, "echo new > ../other/b")
    assert run.changes.review().left_out == {"other/b": "outside the write grants"}


def test_narrow_grants_hold_in_the_copy(project, sh):
    project.write({"src/a": "", "docs/b": "text", "private": "canary"})
    policy = "workspace: copy\nfiles: {read: [docs], write: [src]}\ntools: {run_command: allow}"
    script = "touch src/new; cat docs/b; touch docs/new || cat private || echo ' refused'"
    assert sh(run := project.start(policy), script) == "text refused\n"
    assert run.changes.apply() == ["src/new"]


@pytest.mark.parametrize("state", ["state", "with space"])
def test_the_environment_leads_to_the_copy(state, project, sh, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / state))
    venv = project.write({"src/mine.py": "WORD = 'original'"}).root / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "mine.pth").write_text(f"{project.root}/src\n")
    (packages / "ca.pem").write_text("public")
    (venv / "bin/word").write_text(f"#!{venv}/bin/python\nimport mine; print(mine.WORD)")
    (venv / "bin/word").chmod(0o755)
    run = project.start()
    before = project.snapshot()
    script = (
        "sed -i s/original/copy/ src/mine.py; word; cd venv/lib/*/site*; cat ca.pem; touch x.py"
    )
    assert sh(run, script) == "copy\npublic"
    assert project.snapshot() == before
    assert run.changes.apply() == ["src/mine.py"]


def test_a_toolchain_under_home_works_and_its_token_stays_out(project, sh, monkeypatch):
    home = project.at("../home").write(
        {
            ".cargo/bin/build": "#!/bin/sh\ncat ~/.cargo/registry/crate.pem",
            ".cargo/registry/crate.pem": "built",
            ".cargo/credentials.toml": "canary",
        }
    )
    (home.root / ".cargo/bin/build").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home.root}/.cargo/bin:{os.environ['PATH']}")
    run = project.start()
    assert sh(run, f"build; touch ~/cache; cat {home.root}/.cargo/cred* || true") == "built"
    sh(run, "test -e ~/cache")


def test_a_python_elsewhere_brings_its_time_zones_and_no_other_data(project, sh):
    files = {"bin/python": "", "share/zoneinfo/Zone": "zone", "share/keyrings/login": "canary"}
    prefix = project.at("../prefix").write(files).root
    project.write({".venv/pyvenv.cfg": "home = elsewhere", ".venv/bin/activate": ""})
    (project.root / ".venv/bin/python").symlink_to(prefix / "bin/python")
    assert (
        sh(project.start(), f"cat {prefix}/share/zoneinfo/Zone {prefix}/share/keyrings/login || :")
        == "zone"
    )


def test_a_users_own_tool_works_in_the_copy(project):
    def stamp(text: str) -> None:
        """Write a stamp."""
        Path("stamp").write_text(text)

    policy = "workspace: copy\ntools: {stamp: {default: allow, files: {write: [.]}}}"
    run = project.start(policy, tools=[stamp])
    assert run.call("stamp", {"text": "x"}).status == "ok"
    assert not (project.root / "stamp").exists()
    assert run.changes.apply() == ["stamp"]


def test_rules_follow_the_links_of_the_copy(project, sh):
    policy = """
workspace: copy
files: {write: [.]}
tools:
  run_command: allow
  write_file: {default: deny, after_untrusted: allow, rules: [allow: 'within(args.path, "drafts")']}
"""
    run = project.write({"drafts/a": "", "final/a": ""}).start(policy)
    sh(run, "ln -s ../final drafts/link")
    for path, status in (("drafts/a", "ok"), ("drafts/link/a", "denied")):
        assert run.call("write_file", {"path": path, "content": "x"}).status == status


@pytest.mark.parametrize(
    "entry",
    ["files: {write: [..]}\ntools: {write_file: allow}",
     "import: [mine.py]\ntools: {f: {runs_in: host, files: {write: [.]}}}"],
)  # fmt: skip
def test_nothing_may_write_the_original(entry, project):
    with pytest.raises(PolicyError, match="copy"):
        project.write({"mine.py": "def f(): ..."}).executor(f"workspace: copy\n{entry}")


def test_a_copy_survives_a_resume_unless_it_holds_what_is_now_hidden(project):
    run = project.write({"notes": "canary"}).start(FILE_TOOLS % "")
    run.call("write_file", {"path": "a", "content": "kept"})
    again = project.executor(FILE_TOOLS % "absent").resume(run.id)
    assert again.call("read_file", {"path": "a"}).value == "kept"
    again = project.executor(FILE_TOOLS % "notes").resume(run.id)
    assert "notes, which is now hidden" in again.call("read_file", {"path": "notes"}).content


def test_the_disk_limit_clears_only_copies_without_work(project, monkeypatch):
    monkeypatch.setenv("SANDBOX_WORKSPACE_LIMIT", "2.5MB")
    executor = project.write({"data": "x" * 1_000_000}).executor(FILE_TOOLS % "")
    worked, looked, third = (executor.start() for _ in range(3))
    worked.call("write_file", {"path": "a", "content": ""})
    looked.call("read_file", {"path": "policy.yaml"})
    assert "over 2.5 MB" in third.call("read_file", {"path": "policy.yaml"}).content
    worked.close()
    looked.close()
    assert third.call("read_file", {"path": "policy.yaml"}).status == "ok"
    assert {copy.run_id for copy in Copy.all()} == {worked.id, third.id}


def test_a_copy_cannot_keep_growing(project, sh, monkeypatch):
    monkeypatch.setenv("SANDBOX_WORKSPACE_LIMIT", "2MB")
    free = copies.shutil.disk_usage(project.root)
    monkeypatch.setattr(copies.shutil, "disk_usage", lambda _: free)  # others use this disk too
    sh(run := project.start(), "head -c 3000000 /dev/zero > large")
    free = free._replace(free=free.free - 3_000_000)
    assert "over 2 MB" in run.call("run_command", {"argv": ["true"]}).content
    assert run.changes.apply() == ["large"]


@pytest.mark.parametrize(
    ("script", "stays"),
    [("true", False), ("touch b", True), ("echo 2 > a; git stash -q", True),
     ("git commit -q --allow-empty -m x", True)],
)  # fmt: skip
def test_old_copies_are_cleared_but_never_with_work(script, stays, project, sh):
    sh(run := project.commit({"a": "1"}).start(), script)
    copies.clear_away(copies.KEPT_SECONDS)
    assert run.changes.exists()
    os.utime(Copy(run.id).path("origin.json"), (0, 0))
    copies.clear_away(copies.KEPT_SECONDS)
    assert run.changes.exists() == stays


def test_after_a_discard_the_run_starts_from_the_original(project, sh):
    sh(run := project.write({"a": "one"}).start(), "echo two > a")
    run.changes.discard()
    assert not Copy.all()
    assert sh(run, "cat a") == "one"
