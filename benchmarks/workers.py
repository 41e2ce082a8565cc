"""Times a batch, a tool's first call and a session's step, and sizes 100 tools.

pip install ipykernel
python benchmarks/workers.py
"""

import resource
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from interfaces import table
from jupyter_client.manager import start_new_kernel

from sandbox import Executor

TOOLS = 100
TOOL = 'def tool{}(x: int) -> int:\n    """Return x."""\n    return x\n'
SESSION = """
version: 1
budget: {calls: 100000}
tools:
  run_python: &session
    default: allow
    after_untrusted: allow
    options: {session: true, restricted: false}
  with_files: {<<: *session, use: run_python, files: {write: [results]}}
"""


def milliseconds(run, name):
    time.sleep(0.01)
    started = time.perf_counter()
    assert run.call(name, '{"x": 1}').value == 1
    return (time.perf_counter() - started) * 1000


def many_tools(folder):
    names = [f"tool{number}" for number in range(TOOLS)]
    (folder / "many.py").write_text("".join(map(TOOL.format, range(TOOLS))))
    listed = "".join(f"  {name}: allow\n" for name in names)
    head = "version: 1\nimport: [many.py]\nbudget: {calls: 100000}\ntools:\n"
    (folder / "many.yaml").write_text(head + listed)
    with Executor(folder / "many.yaml", store=folder / "many.db") as executor:
        run, me = executor.start(), psutil.Process()
        milliseconds(run, names[0])
        pairs = [(milliseconds(run, name), milliseconds(run, name)) for name in names[1:]]
        first, warm = map(statistics.median, zip(*pairs, strict=True))
        print(f"Another tool's first call: {first:.2f} ms, {first / warm:.1f}x a warm one")
        time.sleep(0.2)
        memory = sum(child.memory_full_info().pss for child in me.children(recursive=True))
        print(f"{TOOLS} tools, all used: {memory / 1e6:.0f} MB (PSS), {me.num_fds()} descriptors")

        sent = [{"id": "a", "function": {"name": names[0], "arguments": '{"x": 1}'}}]
        batches = {"one call": lambda: run.execute(sent), "four": lambda: run.execute(sent * 4)}
        table("A batch", batches, 200, pause=0.03)


def session(folder):
    (folder / "results").mkdir()
    (folder / "session.yaml").write_text(SESSION)
    manager, kernel = start_new_kernel()
    try:
        with Executor(folder / "session.yaml", store=folder / "session.db") as executor:
            run = executor.start()

            def ours(name, code="x += 1; x"):
                assert run.call(name, {"code": code}).status == "ok"

            def theirs(code="x += 1; x"):
                reply = kernel.execute_interactive(code, output_hook=lambda _: None)
                assert reply["content"]["status"] == "ok"

            ours("run_python", "x = 0"), ours("with_files", "x = 0"), theirs("x = 0")
            steps = {
                "a session": lambda: ours("run_python"),
                "one that may write, so the log syncs": lambda: ours("with_files"),
                "a Jupyter kernel": theirs,
            }
            table("One step", steps, 200)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with tempfile.TemporaryDirectory() as name:
        many_tools(Path(name))
        session(Path(name))
