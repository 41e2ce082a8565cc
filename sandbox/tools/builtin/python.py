"""Runs Python that a model wrote."""

import ast
import math
import os
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from types import CodeType, ModuleType
from typing import IO, Any

from sandbox.errors import LimitReached
from sandbox.output import Capture
from sandbox.tools.builtin import restricted
from sandbox.tools.builtin.setup import Setup

SESSION = """Run Python code. Returns what it printed, the value of a last expression, and charts.

Variables, functions and imports are kept from one call to the next, as in a notebook."""
_VALUE = "value_of_last_expression"
_CHARTS = "sandbox.tools.builtin.python_charts"


class CodeError(Exception):
    """The model's code failed."""


class _Interpreter:
    """Lasts as long as its worker: for one call, or for a session."""

    def __init__(self, setup: Setup) -> None:
        self.steps = 0
        self.output = Capture(setup.limits.output * 4 // 5)
        self.stream = self.output.as_stream()
        self._child_output: IO[bytes] | None = None
        self._is_restricted = setup.options["restricted"]
        if self._is_restricted:
            self._names = restricted.names(setup)
        else:
            main = sys.modules["__main__"] = ModuleType("__main__")  # where pickle looks
            self._names = vars(main)

    def run(self, code: str) -> dict[str, Any]:
        self.steps += 1
        filename = f"<code {self.steps}>"  # so that an error names a line of this call's code
        try:
            with redirect_stdout(self.stream), redirect_stderr(self.stream):
                exec(self._compile(code, filename), self._names)  # nosec B102  # this tool's job
                value = _shown(self._names.pop(_VALUE, None))
        except MemoryError:
            raise LimitReached("memory") from None
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                if "matplotlib.pyplot" in sys.modules:
                    import_module(_CHARTS).discard()
                raise CodeError(_describe(error, filename, self._printed())) from error
            value = None
        result = {"output": self._printed(), "value": value}
        if "matplotlib.pyplot" in sys.modules and (charts := import_module(_CHARTS).take()):
            result["charts"] = charts
        return result

    def capture_children(self) -> None:
        """Programs and forks write to descriptors 1 and 2, which would lead nowhere."""
        import tempfile

        self._child_output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        for descriptor in (1, 2):
            os.dup2(self._child_output.fileno(), descriptor)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_print_to_descriptor)

    def _printed(self) -> str:
        if self._child_output and self._child_output.seek(0, os.SEEK_END):
            self._child_output.seek(0)
            while chunk := self._child_output.read(1 << 16):
                self.output.write(chunk)
            self._child_output.seek(0)
            self._child_output.truncate()
        return self.output.take()

    def _compile(self, code: str, filename: str) -> CodeType:
        tree = ast.parse(code, filename)
        if tree.body and isinstance(last := tree.body[-1], ast.Expr):
            keep = ast.Assign([ast.Name(_VALUE, ast.Store())], last.value)
            tree.body[-1] = ast.fix_missing_locations(ast.copy_location(keep, last))
        if self._is_restricted:
            return restricted.compile_code(tree, filename)
        return compile(tree, filename, "exec")


_interpreter: _Interpreter | None = None


def run_python(setup: Setup, code: str) -> dict[str, Any]:
    """Run Python code. Returns what it printed, the value of a last expression, and charts.

    Nothing is kept from one call to the next.

    Args:
        code: The code to run.
    """
    global _interpreter
    if not _interpreter:
        _interpreter = _Interpreter(setup)
        if setup.limits.processes:
            _interpreter.capture_children()
    return _interpreter.run(code)


def prepare(setup: Setup) -> None:
    backend = os.environ.setdefault("MPLBACKEND", f"module://{_CHARTS}")
    if matplotlib := sys.modules.get("matplotlib"):  # it has read the environment already
        matplotlib.use(backend)


def warm_up(setup: Setup) -> object:
    return _Interpreter(setup).run("import math\nprint([math.pi * n for n in range(2)])\n{'a': 1}")


def _print_to_descriptor() -> None:
    stream = os.fdopen(1, "w", buffering=1, errors="replace", closefd=False)
    sys.stdout = sys.stderr = stream


def _shown(value: object, depth: int = 0) -> object:
    """JSON where the value has a JSON form, and else what an interpreter would show."""
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if depth < 20 and isinstance(value, list | tuple):
        return [_shown(item, depth + 1) for item in value]
    if depth < 20 and isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _shown(item, depth + 1) for key, item in value.items()}
    return _picture(value) or repr(value)


def _picture(value: Any) -> object:
    kind = f"{type(value).__module__}.{type(value).__name__}"
    if kind == "matplotlib.figure.Figure":
        return import_module(_CHARTS).picture(value)
    if kind.startswith("PIL.") and hasattr(value, "_repr_png_") and (png := value._repr_png_()):
        return import_module("sandbox.models").Media(png, "image/png")
    return value if kind == "sandbox.models.Media" else None


def _describe(error: BaseException, filename: str, printed: str) -> str:
    if isinstance(error, SyntaxError) and error.filename in (filename, None):
        lines, message = [error.lineno], error.msg
    else:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == filename]
        message = str(error)
    where = f"Line {lines[-1]}: " if lines else ""
    before = f"\nPrinted before that:\n{printed}" if printed else ""
    return f"{where}{type(error).__name__}: {message}{before}"
