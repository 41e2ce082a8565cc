"""Ordinary programs work under the default limits."""

import os

import pytest

from tests.programs import SYSTEM, need


def output(result):
    assert result.status == "ok", result
    assert (result.value["exit_code"], result.value["stderr"]) == (0, ""), result
    return result.value["stdout"]


def test_git(command):
    call = command()
    output(call("git", "init", "-q", "-b", "main"))
    output(call("sh", "-c", "echo one > a.txt"))
    output(call("git", "add", "."))
    output(call("git", "commit", "-m", "First; $(not a command)"))
    assert output(call("git", "log", "--format=%s")) == "First; $(not a command)\n"
    output(call("git", "gc", "-q"))
    output(call("git", "clone", "-q", ".", "copy"))


def test_tar_keeps_modes_times_and_links(command, tmp_path):
    call = command()
    script = "mkdir a b; echo x > a/f; ln -s f a/l; chmod 751 a/f; touch -d @1000000 a/f"
    output(call("sh", "-c", script))
    output(call("tar", "czf", "a.tgz", "--owner=1234", "-C", "a", "."))
    output(call("tar", "xzf", "../a.tgz", cwd="b"))
    found = (tmp_path / "workspace/b/f").stat()
    assert (found.st_mode & 0o777, found.st_mtime) == (0o751, 1_000_000)
    assert os.readlink(tmp_path / "workspace/b/l") == "f"


@pytest.mark.slow
def test_pytest(command, tmp_path):
    call = command()
    test = "def test_it(tmp_path):\n    (tmp_path / 'x').write_text('x')\n"
    (tmp_path / "workspace/test_it.py").write_text(test)
    assert "1 passed" in output(call("python", "-m", "pytest", "-q"))


def test_node(command):
    need("node", SYSTEM)
    script = """
        require("fs").promises.writeFile("n.txt", "from node")
          .then(() => console.log(require("child_process").execSync("cat n.txt").toString()))
    """
    assert output(command()("node", "-e", script)) == "from node\n"


@pytest.mark.parametrize("isolation", ["kernel", "process"])
def test_a_pipeline_with_grep(command, isolation):
    call = command(isolation=isolation)
    assert output(call("sh", "-c", "seq 100 | grep 7 | sort -rn | head -1")) == "97\n"
    result = call("sh", "-c", "echo out; echo err >&2; exit 3")
    assert result.value == {"exit_code": 3, "stdout": "out\n", "stderr": "err\n"}


@pytest.mark.parametrize("isolation", ["kernel", "process"])
def test_a_timeout_returns_the_output_so_far(command, isolation):
    result = command("limits: {timeout: 1.5s}", isolation=isolation)(
        "sh", "-c", "echo so far; sleep 20"
    )
    assert (result.status, result.value["stdout"]) == ("timeout", "so far\n")
    assert "so far" in result.content


def test_a_child_that_ends_does_not_interrupt_the_next_fork(command):
    script = "for n in $(seq 100); do true | true | true | true; done; echo done"
    assert output(command()("sh", "-c", script)) == "done\n"


def test_a_program_can_signal_its_own_children(command):
    call = command()
    assert call("timeout", "0.1", "sleep", "20").value["exit_code"] == 124
    assert (
        call("timeout", "-s", "KILL", "0.3", "sh", "-c", "echo a; sleep 20").value["stdout"]
        == "a\n"
    )
    assert call("bash", "-c", "sleep 20 & kill -9 $!; wait $!").value["exit_code"] == 137


def test_long_output_keeps_both_ends(command):
    text = output(command("limits: {output: 3kB}")("seq", "100000"))
    assert text.startswith("1\n2\n") and text.endswith("\n100000\n") and "[Cut at" in text


def test_home_is_a_scratch_folder(command):
    call = command()
    assert output(call("sh", "-c", "touch ~/x; ls ~")) == "x\n"
    assert output(call("sh", "-c", "ls ~")) == ""


def test_a_shell_string_is_not_run(command, tmp_path):
    call = command()
    assert "item of its own" in call("touch made").content
    assert not (tmp_path / "workspace/made").exists()


@pytest.mark.slow
def test_numpy_and_pandas(python, tmp_path):
    call = python("files: {read: [.]}", imports="[numpy, pandas]")
    (tmp_path / "workspace/t.csv").write_text("kind,n\na,1\nb,2\na,3\n")
    code = "import pandas; pandas.read_csv('t.csv').groupby('kind').n.sum().to_dict()"
    assert call(code).value["value"] == {"a": 4, "b": 2}
    code = "import numpy; (numpy.ones((300, 300)) @ numpy.ones(300))[:2]"
    assert call(code).value["value"] == [300, 300]


@pytest.mark.parametrize("isolation", [None, "process"])
def test_a_pool_of_processes(python, isolation):
    code = """
        from concurrent.futures import ProcessPoolExecutor
        def negate(n): return -n
        with ProcessPoolExecutor(2) as pool:
            found = list(pool.map(negate, [-1, -2, -3]))
        found
    """
    assert python("limits: {processes: 4}", isolation=isolation)(code).value["value"] == [1, 2, 3]


POOLED = """
import multiprocessing

def negate(n):
    return -n

def negate_all(numbers: list[int], method: str | None = None):
    if method:
        multiprocessing.set_start_method(method)
    with multiprocessing.Pool(2) as pool:
        return pool.map(abs if method else negate, numbers)
"""


@pytest.mark.parametrize("method", [None, "spawn"])
def test_a_pool_in_a_users_tool(make_executor, tmp_path, method):
    (tmp_path / "pooled.py").write_text(POOLED)
    settings = "{default: allow, limits: {processes: 8, timeout: 20s}}"
    run = make_executor(f"import: [pooled.py]\ntools: {{negate_all: {settings}}}").start()
    assert run.call("negate_all", {"numbers": [-1, -2], "method": method}).value == [1, 2]


def test_output_that_grows_as_json_keeps_its_shape(command):
    result = command("limits: {output: 3kB}")("sh", "-c", "yes '\"' | head -9999; echo last >&2")
    assert (result.value["stderr"], result.limit) == ("last\n", "output")
