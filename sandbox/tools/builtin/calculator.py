"""Arithmetic by walking the syntax tree, so that nothing else can run."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

MAX_LENGTH = 2_000
MAX_BITS = 13_000  # just under the 4,300 digits that Python will print
_TOO_LARGE = "The result is too large: more than about 3,900 digits."


def _power(base: float, exponent: float) -> float:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > MAX_BITS:
        raise OverflowError(_TOO_LARGE)
    result: float = base**exponent
    return result


def _bounded(function: Callable[..., int], largest: int) -> Callable[..., int]:
    def bounded(*numbers: int) -> int:
        if any(abs(number) > largest for number in numbers):
            raise OverflowError(f"{function.__name__} takes numbers up to {largest}.")
        return function(*numbers)

    return bounded


def _round(number: float, digits: int | None = None) -> float:
    return round(number, digits and max(-4_000, min(digits, 4_000)))


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FROM_MATH = (
    "sqrt cbrt exp log log2 log10 sin cos tan asin acos atan atan2 sinh cosh tanh "
    "floor ceil trunc degrees radians hypot gcd lcm"
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
    "abs": abs,
    "min": min,
    "max": max,
    "ln": math.log,
    "pow": _power,
    "round": _round,
    "factorial": _bounded(math.factorial, 1_400),
    "comb": _bounded(math.comb, 10_000),
}
_CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}
# Replaced in the text, so that "^" binds as tightly as a power should.
_SPELLINGS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-", "（": "(", "）": ")"})


def calculator(expression: str) -> float:
    """Evaluate an arithmetic expression.

    Args:
        expression: Numbers, + - * / // % **, pi, e and functions such as sqrt, log, sin and
            round. For example: 17 * (23 + sqrt(2))
    """
    if len(expression) > MAX_LENGTH:
        raise ValueError(f"The expression is longer than {MAX_LENGTH} characters.")
    text = expression.translate(_SPELLINGS).replace("math.", "").strip()
    if re.search(r"\d,0\d", text):  # max(1,000) would otherwise be 1
        raise ValueError("Write numbers without thousands separators.")
    try:
        return _evaluate(ast.parse(text, mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"This is not an arithmetic expression: {error.msg}.") from None
    except RecursionError, MemoryError:
        raise ValueError("The expression is nested too deeply.") from None


def warm_up() -> object:
    return calculator("1.5 + 2 * 3")


def _evaluate(node: ast.expr) -> float:
    value: float
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            value = number
        case ast.Name(id=name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
        case ast.Call(func=ast.Name(id=name), args=operands, keywords=[]) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_evaluate, operands))
        case _:
            raise ValueError(
                f"{ast.unparse(node)[:60]!r} is not arithmetic. Use numbers without separators, "
                f"+ - * / // % **, and: {', '.join([*_CONSTANTS, *_FUNCTIONS])}."
            )
    if isinstance(value, complex):
        raise ValueError("The result is not a real number.")
    if value.bit_length() > MAX_BITS if isinstance(value, int) else not math.isfinite(value):
        raise OverflowError(_TOO_LARGE)
    return value
