"""Runs Python that a model wrote."""

import ast
import math
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout
from types import CodeType, ModuleType
from typing import Any

from sandbox.errors import LimitReached
from sandbox.output import Capture
from sandbox.tools.builtin import restricted
from sandbox.tools.builtin.setup import Setup

FILENAME = "<code>"
_VALUE = "value_of_last_expression"


class CodeError(Exception):
    """The model's code failed."""


def run_python(setup: Setup, code: str) -> dict[str, Any]:
    """Run Python code. Returns what it printed, and the value of a last expression.

    Nothing is kept from one call to the next.

    Args:
        code: The whole program.
    """
    output = Capture(setup.limits.output * 4 // 5)
    stream = output.as_stream()
    try:
        with redirect_stdout(stream), redirect_stderr(stream):
            program, names = _compile(code, setup.options)
            exec(program, names)  # nosec B102  # running the model's code is this tool's job
            value = _shown(names.get(_VALUE))
    except MemoryError:
        raise LimitReached("memory") from None
    except SystemExit as stop:
        if stop.code:
            raise CodeError(_describe(stop, output.take())) from None
        value = None
    except Exception as error:
        raise CodeError(_describe(error, output.take())) from error
    return {"output": output.take(), "value": value}


def warm_up(setup: Setup) -> object:
    return run_python(setup, "import math\nprint([math.pi * n for n in range(2)])\n{'a': 1}")


def _compile(code: str, options: dict[str, Any]) -> tuple[CodeType, dict[str, Any]]:
    tree = ast.parse(code, FILENAME)
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        keep = ast.Assign([ast.Name(_VALUE, ast.Store())], last.value)
        tree.body[-1] = ast.fix_missing_locations(ast.copy_location(keep, last))
    if options["restricted"]:
        return restricted.compile_code(tree, FILENAME), restricted.names(options["imports"])
    main = sys.modules["__main__"] = ModuleType("__main__")  # where pickle looks for its classes
    return compile(tree, FILENAME, "exec"), vars(main)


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
    return repr(value)


def _describe(error: BaseException, printed: str) -> str:
    if isinstance(error, SyntaxError) and error.filename == FILENAME:
        lines, message = [error.lineno], error.msg
    else:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == FILENAME]
        message = str(error)
    where = f"Line {lines[-1]}: " if lines else ""
    before = f"\nPrinted before that:\n{printed}" if printed else ""
    return f"{where}{type(error).__name__}: {message}{before}"
