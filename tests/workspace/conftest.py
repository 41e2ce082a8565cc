import subprocess

import pytest

from sandbox import Executor
from sandbox.onboarding.starters import starter
from tests.programs import need


class Project:
    """A folder of the owner's, and what the owner does in it."""

    def __init__(self, root, executors):
        self.root, self._executors = root, executors
        root.mkdir(parents=True, exist_ok=True)

    def at(self, path):
        return Project(self.root / path, self._executors)

    def write(self, files):
        for name, content in files.items():
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return self

    def read(self, name):
        return (self.root / name).read_text()

    def git(self, *arguments):
        settings = ["user.name=Owner", "user.email=o@example.test", "protocol.file.allow=always"]
        command = [need("git"), *(word for s in settings for word in ("-c", s)), *arguments]
        return subprocess.run(
            command, cwd=self.root, check=True, capture_output=True
        ).stdout.decode()

    def commit(self, files):
        self.write(files).git("init", "-q", "-b", "main")
        self.git("add", "-f", *files)
        self.git("commit", "-qm", "First")
        return self

    def snapshot(self):
        return {
            str(path.relative_to(self.root)): (
                path.lstat().st_mode,
                path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes(),
            )
            for path in self.root.rglob("*")
            if ".git" not in path.parts
        }

    def executor(self, policy=None, **options):
        """By default, under the coding starter as `sandbox init` writes it."""
        path = self.root / "policy.yaml"
        if policy or not path.exists():
            path.write_text(f"version: 1\n{policy}" if policy else starter("coding", self.root))
        self._executors.append(Executor(path, **options))
        return self._executors[-1]

    def start(self, policy=None, **options):
        return self.executor(policy, **options).start()


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    executors = []
    yield Project(tmp_path / "project", executors)
    for executor in executors:
        executor.close()


@pytest.fixture
def sh():
    def run(run, script):
        result = run.call("run_command", {"argv": ["sh", "-ec", script]})
        assert result.status == "ok", result.content
        assert result.value["exit_code"] == 0, result.value
        return result.value["stdout"]

    return run
