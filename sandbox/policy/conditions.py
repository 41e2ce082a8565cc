"""CEL expressions: compiled at load, and evaluated within a bound on their work."""

import json
import operator
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from cel_expr_python import cel

from sandbox.models import Json, JsonObject
from sandbox.policy import addresses
from sandbox.policy.references import References, find_references
from sandbox.text import did_you_mean

MAX_WORK = 20_000_000  # bytes scanned by one expression: about a tenth of a second at worst
MAX_MAPPED = 3_000  # items for map or filter, which take about as long then

_NAMES = ["args", "context", "within", "host", "domain", "size", "has", "matches", "contains"]
_NAMES += ["startsWith", "endsWith", "lowerAscii", "exists", "all", "true", "false", "null"]
_FROM_PYTHON = {"len": "size(x)", "any": "list.exists(x, ...)", "None": "null"}

# The folder in which `within` follows links, while a call of a run with a private copy is judged.
private_copy: ContextVar[str | None] = ContextVar("private_copy", default=None)


class Unjudgeable(Exception):
    """An expression has no value for this call."""


class Expression:
    def __init__(self, text: str, compiled: Any, parts: References) -> None:
        self.text = text
        self.references = parts
        self._compiled = compiled

    def value(self, arguments: JsonObject, context: Mapping[str, Json]) -> Json:
        if not self.references.reads_all:  # CEL copies whatever it is given
            arguments = {
                key: arguments[key] for key in self.references.arguments if key in arguments
            }
        if self._too_much_work(arguments):
            raise Unjudgeable("the arguments are too large for this condition")
        try:
            result = self._compiled.eval(data={"args": arguments, "context": dict(context)})
        except RuntimeError as error:
            raise Unjudgeable(_without_status(str(error))) from None
        # A failure comes back as a value, and that value is truthy.
        if result.type() == cel.Type.ERROR:
            raise Unjudgeable(_without_status(result.value()))
        return result.plain_value()

    def holds(self, arguments: JsonObject, context: Mapping[str, Json]) -> bool:
        value = self.value(arguments, context)
        if not isinstance(value, bool):
            raise Unjudgeable("its value is neither true nor false")
        return value

    def _too_much_work(self, arguments: JsonObject) -> bool:
        """CEL counts iterations, but not what each one costs, and it cannot be interrupted."""
        parts = self.references
        if parts.builds_list and max(_lengths(arguments)) > MAX_MAPPED:
            return True
        if not (parts.rescans or parts.searches or parts.resolves_many):
            return False
        text = json.dumps(arguments, ensure_ascii=False)
        passes = max(
            sum(_lengths(arguments)) if parts.rescans else 1,
            len(text) // 256 if parts.searches else 1,
            400 if parts.resolves_many else 1,
        )
        return len(text) * passes > MAX_WORK


class Compiler:
    def __init__(self, workdir: str) -> None:
        text, number, whole = cel.Type.STRING, cel.Type.DOUBLE, cel.Type.INT

        def within(path: str, folder: str) -> bool:
            if copy := private_copy.get():
                path, folder = (addresses.moved(each, workdir, copy) for each in (path, folder))
            return addresses.within(copy or workdir, path, folder)

        functions = [
            _function("within", within, cel.Type.BOOL, [text, text]),
            _function("host", addresses.host, text, [text]),
            _function("domain", addresses.domain, text, [text]),
            # The library's string extension also brings functions whose work has no bound.
            _function("lowerAscii", _lower_ascii, text, [text], member=True),
        ]
        # JSON has one kind of number, so `args.price * 2` must work for 1.5 as it does for 1.
        arithmetic = (operator.add, operator.sub, operator.mul, operator.truediv)
        for sign, apply in zip("+-*/", arithmetic, strict=True):
            functions.append(
                _function(f"_{sign}_", apply, number, [number, whole], [whole, number])
            )
        mapping = cel.Type.Map(text, cel.Type.DYN)
        self._environment = cel.NewEnv(
            variables={"args": mapping, "context": mapping},
            extensions=[cel.CelExtension("sandbox", functions)],
        )

    def condition(self, written: str | bool) -> Expression:
        return self._compile(json.dumps(written) if isinstance(written, bool) else written, True)

    def expression(self, text: str) -> Expression:
        return self._compile(text, False)

    def _compile(self, text: str, is_condition: bool) -> Expression:
        try:
            compiled = self._environment.compile(text)
        except RuntimeError as error:
            raise ValueError(_compile_error(text, str(error))) from None
        if is_condition and compiled.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
            raise ValueError(f"`{text}` is neither true nor false. Compare it with something.")
        parts = find_references(text)
        for pattern in parts.patterns:
            probe = self._environment.compile(f'"".matches({pattern})').eval()
            if probe.type() == cel.Type.ERROR:
                raise ValueError(f"{_without_status(probe.value())}. Patterns use RE2 syntax.")
        return Expression(text, compiled, parts)


def _function(
    name: str, body: Callable[..., Any], returns: Any, *signatures: list[Any], member: bool = False
) -> Any:
    overloads = [
        cel.Overload(
            f"{name}/{index}",
            return_type=returns,
            parameters=parameters,
            is_member=member,
            impl=body,
        )
        for index, parameters in enumerate(signatures)
    ]
    return cel.FunctionDecl(name, overloads)


def _lower_ascii(text: str) -> str:
    return text.encode().lower().decode()


def _lengths(value: Json) -> Iterator[int]:
    """Of every list and mapping."""
    if isinstance(value, dict | list):
        yield len(value)
        for item in value.values() if isinstance(value, dict) else value:
            yield from _lengths(item)


def _without_status(message: str) -> str:
    return re.sub(r"^[A-Z_]+: | \[[A-Z_]+\]$", "", message[:300])


def _compile_error(text: str, message: str) -> str:
    problem = re.sub(r"^ERROR: <input>:\S+ | \(in container.*", "", _without_status(message))
    problem = problem.partition("\n")[0]
    code = re.sub(r""" "[^"]*" | '[^']*' """, "", text, flags=re.VERBOSE)
    if odd := re.search(r"[^\0-~]", code):
        hint = f" It has a {unicodedata.name(odd[0], 'sign')}. Use plain quotes and spaces."
    elif habit := re.search(rf"(?<!args\.)\b({'|'.join(_FROM_PYTHON)})\b", code):
        hint = f" For {habit[1]}, write {_FROM_PYTHON[habit[1]]}."
    elif "escape sequence" in problem:
        hint = ' Write a pattern as raw text: r"\\d+".'
    elif unknown := re.search(r"undeclared reference to '(\w+)", problem):
        hint = did_you_mean(unknown[1], _NAMES) or (
            f' An argument is written args.{unknown[1]}, and text "{unknown[1]}".'
        )
    elif re.search(r"\b(and|or|not)\b", code):
        hint = " Write &&, || and ! for and, or and not."
    elif re.search(r"(?<![=!<>])=(?!=)", code):
        hint = " Write == to compare."
    else:
        hint = " Check its brackets, quotes and types."
    return f"`{text}` is not valid CEL: {problem}.{hint}"
