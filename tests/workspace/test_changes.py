"""The way back: review, apply, undo and branch."""

import json
import os
import subprocess
import sys

import pexpect
import pytest

from sandbox.errors import ChangesError
from sandbox.workspace import journal
from sandbox.workspace.copy import Copy

FILES = {"a": "one\n", "gone/b": "b\n", "dir/c": "c\n", "file": "f\n", "run.sh": "true\n"}
EVERY_KIND = """
echo two > a; rm -r gone dir file; echo now a file > dir; mkdir -p file new/deep
echo g > file/g; echo 茶 > new/deep/茶; chmod 4755 run.sh; ln -s ../a new/link; printf '\\0' > bin
"""


def test_apply_and_undo_every_kind_of_change(project, sh):
    run = project.write(FILES).start()
    (project.root / "a").chmod(0o640)
    before = project.snapshot()
    sh(run, EVERY_KIND)
    diff = run.changes.diff()
    for line in ("-one\n+two\n", "deleted gone/b", "run.sh (executable)", "new/link (a link)"):
        assert line in diff
    assert "bin  [Its content cannot be shown.]" in diff
    assert project.snapshot() == before
    assert len(run.changes.apply()) == 10
    after = project.snapshot()
    assert after["a"] == (0o100640, b"two\n")
    assert (after["run.sh"][0], project.read("new/link")) == (0o100755, "two\n")
    assert (project.read("dir"), project.read("file/g")) == ("now a file\n", "g\n")
    assert "gone" not in after
    assert not run.changes.review()
    run.changes.undo()
    assert project.snapshot() == before
    run.changes.apply()
    assert project.snapshot() == after


def test_each_apply_builds_on_the_last(project, sh):
    run = project.write({"a": "1\n"}).start()
    for number in "23":
        sh(run, f"echo {number} > a")
        assert run.changes.apply() == ["a"]
    for number in "21":
        run.changes.undo()
        assert project.read("a") == f"{number}\n"
    with pytest.raises(ChangesError, match="nothing to undo"):
        run.changes.undo()


def test_a_folder_that_gets_its_name_back_after_an_apply_keeps_its_files(project, sh):
    run = project.write({"a/x": "precious\n"}).start()
    for move in ("mv a b", "mv b a"):
        sh(run, move)
        assert run.changes.apply() == ["a/x", "b/x"]
    assert project.read("a/x") == "precious\n"


def test_empty_folders_give_way_to_a_file_and_undo_keeps_a_folder_private(project, sh):
    run = project.write({"dir/c": "c\n", "file": "f\n"}).start()
    (project.root / "dir").chmod(0o700)
    before = project.snapshot()
    (project.root / "dir/empty").mkdir()
    sh(run, "rm -r dir file; echo d > dir; mkdir file; echo g > file/g")
    run.changes.apply()
    assert project.read("dir") == "d\n"
    (project.root / "file/empty").mkdir()
    run.changes.undo()
    assert project.snapshot() == before


def test_undo_is_refused_while_a_file_stands_where_a_folder_was(project, sh):
    sh(run := project.write({"dir/c": "c\n", "a": "1\n"}).start(), "rm -r dir; echo 2 > a")
    run.changes.apply()
    before = project.write({"dir": "mine\n"}).snapshot()
    with pytest.raises(ChangesError, match="Nothing was undone, since dir/c"):
        run.changes.undo()
    assert project.snapshot() == before
    run.changes.discard()


@pytest.mark.parametrize(
    "rules",
    ["*\n!*/\n!*.py", "logs/**\n!logs/*.md", "*.log\n!logs\nnew/ ", "/*\n!/new\n/new/*\n!a.py",
     "logs\n!logs/a.md\nnew/**/", "**/deep/*\n!*.md\na.py/"],
)  # fmt: skip
def test_what_comes_back_is_what_git_does_not_ignore(rules, project, sh):
    run = project.commit({".gitignore": rules}).write({"logs/old": ""}).start()
    listing = "git ls-files --others --exclude-standard"
    before = set(sh(run, listing).split())
    script = "mkdir -p new/deep; for d in . logs new new/deep; do touch $d/a.py $d/a.md $d/a.log"
    added = set(sh(run, f"{script}; done; {listing}").split()) - before
    assert {change.path for change in run.changes.review().changes} == added != set()


def test_a_branch_of_the_owners_is_not_moved_but_the_runs_own_is(project, sh):
    run = project.commit({"a": "1\n"}).start()
    project.git("branch", "release")
    for number in "23":
        sh(run, f"echo {number} > a; git commit -qam Next")
        assert project.git("show", f"{run.changes.branch()}:a") == f"{number}\n"
    with pytest.raises(ChangesError, match="already have a branch release"):
        run.changes.branch("release")
    assert project.git("show", "release:a") == "1\n"


def test_commits_in_an_inner_checkout_count_as_work_until_they_are_applied(project, sh):
    project.at("lib").commit({"c": "1\n"})
    run = project.commit({"a": "1\n"}).start()
    sh(run, "true")
    assert not run.changes.review().has_work()
    sh(run, "cd lib; git checkout -qb side; echo 2 > c; git commit -qam Next; git checkout -q main")
    assert run.changes.review().has_work()
    sh(run, "git -C lib checkout -q side")
    assert run.changes.apply() == ["lib/c"]
    assert not run.changes.review().has_work()


def test_a_change_that_keeps_size_and_time_is_seen(project, sh):
    run = project.write({"a": "one", "x/f": "x", "y/f": "y", "same": "s"}).start()
    sh(run, "cp -p a ~/t; printf two > a; touch -r ~/t a; mv x z; mv y x; mv z y; touch same")
    assert [change.path for change in run.changes.review().changes] == ["a", "x/f", "y/f"]


def test_only_what_was_shown_is_applied(project, sh):
    sh(run := project.write({"a": "one"}).start(), "echo shown > a")
    digest = run.changes.review().digest
    run.changes.diff()
    sh(run, "echo unseen > a")
    for arguments in ((), (digest,)):
        with pytest.raises(ChangesError, match="since the diff was shown"):
            run.changes.apply(*arguments)
    assert project.read("a") == "one"


def test_a_file_swapped_during_the_apply_is_not_applied(project, sh, monkeypatch):
    sh(run := project.write({"a": "one"}).start(), "echo shown > a")
    begin = journal.begin
    monkeypatch.setattr(journal, "begin", lambda *a: [sh(run, "echo unseen > a"), begin(*a)][1])
    with pytest.raises(ChangesError, match="changed after it was shown"):
        run.changes.apply()
    assert project.read("a") == "one"


@pytest.mark.parametrize(
    ("script", "owners"),
    [("echo x > a", "a"), ("rm a", "a"), ("echo x > b", "b"), ("mkdir b; touch b/c", "b"),
     ("touch b", "b/c")],
)  # fmt: skip
def test_the_owners_edit_is_a_conflict(script, owners, project, sh):
    sh(run := project.write({"a": "one", "mine": ""}).start(), f"{script}; touch other")
    before = project.write({owners: "the owner's", "mine": "edited"}).snapshot()
    assert "CONFLICT" in run.changes.diff()
    with pytest.raises(ChangesError, match="you too have changed"):
        run.changes.apply()
    assert project.snapshot() == before
    assert run.changes.apply(paths=["other"]) == ["other"]


def test_undo_keeps_a_later_edit(project, sh):
    sh(run := project.write({"a": "one"}).start(), "echo two > a; touch b")
    run.changes.apply()
    before = project.write({"a": "three"}).snapshot()
    with pytest.raises(ChangesError, match="a changed after the apply"):
        run.changes.undo()
    assert project.snapshot() == before


def test_what_never_comes_back(project, sh):
    project.commit({".gitignore": "*.log\nbuild/\n", "kept.log": "", "tests/t": "", ".husky/x": ""})
    project.git("config", "core.hooksPath", ".husky")
    run = project.write({"node_modules/dep/index.js": "", "old.log": "", ".env": "mine"}).start()
    before = project.snapshot()
    sh(
        run,
        """
        mkdir -p build __pycache__ .git/hooks bare/objects bare/refs sub/.GIT; git init -q nested
        touch new.log build/out __pycache__/a.pyc .git/hooks/pre-commit .husky/pre-commit
        touch bare/HEAD bare/config bare/objects/x bare/refs/x sub/.GIT/config .env tests/.env
        echo gitdir: x > sub/.git; mkfifo pipe; echo x | tee old.log kept.log node_modules/dep/*
        printf '.gitignore\\nconftest.py\\n' > tests/.gitignore; touch tests/conftest.py
        ln -s /etc/passwd out1; ln -s ../x out2; ln -s .env out3; ln -s .git/config out4
        ln -s tests/../.. out5
        """,
    )
    assert {"out1", "tests/conftest.py", "bare/"} < run.changes.review().left_out.keys()
    assert run.changes.apply() == ["kept.log"]
    assert project.snapshot() | {"kept.log": 0} == before | {"kept.log": 0}


def test_the_hooks_of_a_linked_worktree_stay_as_they_are(project, sh):
    main = project.at("main").commit({"hooks/pre-commit": "", ".husky/pre-push": ""})
    main.git("config", "core.hooksPath", "hooks")
    main.git("worktree", "add", "../linked")
    sh(run := project.at("linked").start(), "echo x | tee hooks/* .husky/*")
    review = run.changes.review()
    assert review.left_out == {"hooks/pre-commit": "git would obey it"}
    assert [change.warning for change in review.changes] == [
        "This changes what your git hooks run."
    ]


def test_a_review_follows_no_link_and_takes_no_locked_folder_for_empty(project, sh, monkeypatch):
    outside = project.at("../outside").write({"a": "canary"})
    run = project.write({"src/a": "one", "locked/b": ""}).start()
    sh(run, f"rm -r src; ln -s {outside.root} src")
    opened = os.open

    def refusing(path, *arguments, **options):  # as for any user but root
        if path == "locked":
            raise PermissionError(13, "Permission denied")
        return opened(path, *arguments, **options)

    monkeypatch.setattr(os, "open", refusing)
    assert "canary" not in run.changes.diff()
    assert run.changes.apply() == ["src/a"]
    assert outside.read("a") == "canary"


def test_a_change_to_the_policy_or_a_tool_is_pointed_out(project, sh):
    project.write({"my_tools.py": "", "plain": ""})
    policy = (
        "import: [my_tools.py]\nworkspace: copy\nfiles: {write: [.]}\ntools: {run_command: allow}"
    )
    sh(run := project.start(policy), "echo '#' | tee -a my_tools.py plain policy.yaml")
    warnings = [change.warning for change in run.changes.review().changes]
    assert warnings == ["This changes a tool's code.", None, "This changes the policy."]


CRASH = """
import os, sys
from sandbox.store import open_store
from sandbox.workspace import Changes
left, sync = int(sys.argv[3]), os.fsync
def counting(file):
    global left
    (left := left - 1) or os._exit(9)
    sync(file)
with open_store(None) as store:
    os.fsync = counting
    getattr(Changes(store, sys.argv[1]), sys.argv[2])()
"""


@pytest.mark.slow
@pytest.mark.parametrize("action", ["apply", "undo"])
def test_a_crash_at_any_step_loses_nothing(action, project, sh):
    sh(run := project.write(FILES).start(), EVERY_KIND)
    before = project.snapshot()
    run.changes.apply()
    after = project.snapshot()
    for step in range(1, 100):
        if (project.snapshot() == after) == (action == "apply"):
            run.changes.undo() if action == "apply" else run.changes.apply()
        ran = subprocess.run([sys.executable, "-c", CRASH, run.id, action, str(step)])
        run.changes.review()
        assert project.snapshot() in (before, after)
        if ran.returncode != 9:
            break
    assert (ran.returncode, step > 10) == (0, True)


def test_an_error_half_way_is_rolled_back(project, sh, monkeypatch):
    sh(run := project.write(FILES).start(), EVERY_KIND)
    before, replace = project.snapshot(), os.replace

    def full(old, new, **folders):
        if new == "link":
            raise OSError(28, "No space left on device")
        replace(old, new, **folders)

    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(ChangesError, match="No space"):
        run.changes.apply()
    assert project.snapshot() == before


@pytest.mark.parametrize("tidy", ["true", "git gc -q"])
def test_commits_become_a_branch_and_the_copys_settings_run_nothing(tidy, project, sh, tmp_path):
    run, canary = project.commit({"a": "one\n"}).start(), tmp_path / "canary"
    settings = "core.fsmonitor uploadpack.packObjectsHook core.alternateRefsCommand diff.external"
    sh(
        run,
        f"""echo two > a; git commit -qam Second; {tidy}; echo '* filter=x' > .gitattributes
        for key in {settings} filter.x.clean; do git config $key 'touch {canary}'; done""",
    )
    assert run.changes.review().has_commits
    assert run.changes.branch("mine") == "mine"
    assert (project.git("show", "mine:a"), project.read("a")) == ("two\n", "one\n")
    assert not run.changes.review().has_commits
    run.changes.apply()
    project.git("fsck", "--strict")
    assert not canary.exists()
    subprocess.run(["git", "status"], cwd=Copy(run.id).tree.root, capture_output=True)
    assert canary.exists()  # so the settings were armed


@pytest.mark.parametrize(
    "script",
    ["touch .env", "touch a.log", "ln -s /etc/passwd link",
     "mkdir -p x/objects x/refs; touch x/HEAD x/objects/a x/refs/a x"],
)  # fmt: skip
def test_a_branch_brings_nothing_that_an_apply_would_not(script, project, sh):
    run = project.commit({".gitignore": "*.log\npolicy.yaml"}).start()
    name = script.split()[-1]
    sh(run, f"{script}; git add -f {name}; git commit -qm A; git rm -qr {name}; git commit -qm B")
    with pytest.raises(ChangesError, match=f"a commit changes {name}"):
        run.changes.branch()
    assert project.git("branch") == "* main\n"


def test_a_model_asks_and_the_approval_is_for_that_diff(project, sh):
    executor = project.write({"a": "one\n"}).executor()
    run = executor.start()
    assert "nothing to apply" in run.call("apply_changes").content
    for later, status, text in (("echo 3 > a", "denied", "one\n"), ("true", "ok", "two\n")):
        sh(run, "echo two > a")
        waiting = run.call("apply_changes")
        assert "-one\n+two\n" in executor.approvals.get(waiting.id).diff
        executor.approvals.approve(waiting.id)
        sh(run, later)
        assert (run.proceed(waiting.id).status, project.read("a")) == (status, text)
    assert run.changes.undo() == ["a"]


def test_no_rule_lets_a_model_apply_unseen(project):
    tools = "{write_file: allow, apply_changes: allow}"
    run = project.start(f"workspace: copy\nfiles: {{write: [.]}}\ntools: {tools}")
    run.call("write_file", {"path": "a", "content": ""})
    assert "must approve" in run.call("apply_changes").content
    assert not (project.root / "a").exists()


def test_the_command_shows_applies_undoes_and_logs(project, sh, cli):
    sh(run := project.write({"a": "one\n"}).start(), r"printf 'two\033[2K\n' > a")
    assert "+two\\x1b[2K" in cli("changes", "show", run.id).stdout
    assert "Applied 1 file." in cli("changes", "apply", run.id, "--by", "ann").stdout
    assert cli("changes", "undo", run.id).returncode == 0
    assert project.read("a") == "one\n"
    assert run.id in cli("changes", "list").stdout
    assert cli("changes", "discard", run.id).returncode == 0
    assert "no private copy" in cli("changes", "show", run.id).stderr
    with project.executor().store as store:
        rows = store.read("SELECT body FROM records WHERE kind = 'changes' ORDER BY seq")
    bodies = [json.loads(body) for (body,) in rows]
    assert [body["action"] for body in bodies] == ["apply", "undo", "discard"]
    assert (bodies[0]["by"], bodies[0]["files"]) == ("ann", ["a"])


@pytest.mark.slow
def test_the_closing_question(project, sh):
    sh(run := project.write({"a": "one\n"}).start(), "echo two > a")
    code = f"""
from sandbox.cli.changes import offer_to_apply
from sandbox.store import open_store
from sandbox.workspace import Changes
offer_to_apply(Changes(open_store(None), {run.id!r}))"""
    for answer, text in (("", "one\n"), ("y", "two\n")):
        with pexpect.spawn(sys.executable, ["-c", code], timeout=60) as terminal:
            terminal.expect(r"changed a.*Apply these")
            terminal.sendline("d")
            terminal.expect(r"\+two.*Apply these")
            terminal.sendline(answer)
            terminal.expect(pexpect.EOF)
        assert project.read("a") == text
