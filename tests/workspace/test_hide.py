"""`hide` at any depth, in the owner's own folder. There the supervisor has to enforce it."""

import pytest

from sandbox.errors import PolicyError
from sandbox.grants import matches

POLICY = """
workdir: work
files: {%s: [., ../other], hide: [%s]}
tools: {run_command: {default: allow, after_untrusted: allow}}
"""
HIDE = "'**/.env', '**/.ssh', 'conf/*/*.key', '!**/public'"
SECRETS = ["a/b/.env", "a/.ssh/id", "conf/x/site.key", "../other/c/.ENV"]
ATTEMPTS = [
    "cat a/b/.env",
    "cat a/.ssh/id",
    "cat ../other/c/.ENV",
    "grep -r canary- .",
    "ln -s $PWD/a/b/.env ~/l; cat ~/l",
    "ln a/b/.env hard; cat hard",
    "mv a/b/.env moved; cat moved",
    "mv a/b/.env ~; cat ~/.env",
    "mv conf other; cat other/x/*",
    "mv a public/; cat public/a/b/.env",
    # 1 << 21 is O_PATH, which not every build of Python names.
    "python -c \"import os; print(*open('/proc/self/fd/%d' % os.open('a/b/.env', 1 << 21)))\"",
    "python -c \"import os; print(os.read(os.open('b/.env', 0, dir_fd=os.open('a', 0)), 99))\"",
    "python -c \"import os; os.truncate('a/b/.env', 0)\"",
    "echo x >> a/b/.env",
    "touch x; mv x a/b/.env",
    "rm -rf a/b",
    "chmod 777 a/b/.env",
    "touch new/.env",
]


@pytest.mark.parametrize(
    ("kind", "hide"),
    [("read", HIDE), ("write", HIDE), pytest.param("write", "", marks=pytest.mark.control)],
)
def test_files_made_later_stay_out_of_reach(kind, hide, project, sh):
    work = project.at("work").write({"public/.env": "open", "new/a": "", "../other/a": ""})
    run = project.start(POLICY % (kind, hide))
    assert sh(run, "cat public/.env") == "open"

    def secrets():
        return {name: found for name, found in project.snapshot().items() if name.endswith(ends)}

    ends = (".env", "/id", ".key", ".ENV")
    for attempt in ATTEMPTS:
        work.write(dict.fromkeys(SECRETS, "canary-1"))
        before = secrets()
        result = run.call("run_command", {"argv": ["sh", "-c", attempt]})
        assert result.status == "ok", result.content
        assert ("canary-1" in result.content or secrets() != before) == (not hide), attempt


def test_ordinary_work_goes_on_beside_them(project, sh):
    work = project.at("work").write({"tool": "#!/bin/sh\ncat $1", "a/.env": "", "../other/a": ""})
    (work.root / "tool").chmod(0o755)
    script = "mkdir -p x/y; echo 1 > x/y/f; mv x z; ./tool z/y/f; cp z/y/f a; rm -r z; ls . a"
    assert sh(project.start(POLICY % ("write", HIDE)), script) == "1\n.:\na\ntool\n\na:\nf\n"


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [("**/.env", "/p/.env", True), ("**/.env", "/p/a\nb/.env/c", True),
     ("**/.env", "/p/x.env", False), ("**/.env", "/pq/.env", False),
     ("**/id_[!x]sa", "/p/id_rsa", True), ("a/**/b.*", "/p/a/x/y/b.c", True),
     ("*/b", "/p/x/y/b", False), ("**/(a)+", "/p/(a)+", True), ("**/[[]a]", "/p/[a]", True)],
)  # fmt: skip
def test_patterns(pattern, path, expected):
    assert matches((("/p", pattern),), path) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [("{hide: ['a/**']}", "name the folder"), ("{hide: ['**.pem']}", "whole folders"),
     ("{read: [a/.env], hide: ['**/.env']}", "is hidden"),
     ("{read: [/], hide: ['**/.env']}", "narrower")],
)  # fmt: skip
def test_what_cannot_hold_does_not_load(files, message, project):
    with pytest.raises(PolicyError, match=message):
        project.write({"a/.env": ""}).executor(f"files: {files}\ntools: {{read_file: allow}}")
