"""A newcomer must be able to follow a call."""

import sys
from pathlib import Path

import sandbox

TOOL = '''
from sandbox import tool

@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b
'''
MOST_FILES = 28


def test_a_warm_call_crosses_few_files(make_executor, tmp_path):
    (tmp_path / "sums.py").write_text(TOOL)
    run = make_executor("import: [sums.py]\ntools: {add: allow}").start("Add.")
    call = {"id": "1", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}
    package = Path(sandbox.__file__).parent

    def crossed():
        files = set()
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            [message] = run.execute([call])
        finally:
            sys.setprofile(None)
        assert message["content"] == "3"
        return {name for name in files if Path(name).is_relative_to(package)}

    # Tracing joins in only where the application, or another test, has imported OpenTelemetry.
    warm = min((crossed() for _ in range(10)), key=len) - {str(package / "gate" / "tracing.py")}
    assert len(warm) <= MOST_FILES, sorted(warm)
