"""Reads a function's parameters: for a schema, and against one that the user wrote."""

import inspect
import json
import re
import sys
import types
import typing
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from sandbox.models import CallInfo, Json, JsonObject
from sandbox.text import did_you_mean
from sandbox.tools import fields
from sandbox.tools.entry import Entry
from sandbox.tools.structure import admits_more

Parameter = inspect.Parameter
EMPTY = Parameter.empty

_FITTING_TYPES: dict[object, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
}
_CONTEXTS = {
    ("agents", "RunContextWrapper"),
    ("agents", "ToolContext"),
    ("pydantic_ai", "RunContext"),
}


class Signature:
    """The parameters that a model fills in. Problems are raised as ValueError."""

    def __init__(self, function: Callable[..., Any], skip: int = 0) -> None:
        self._all = [_resolved(p, function) for p in _parameters(function)[skip:]]
        self._info = next((p.name for p in self._all if _is_info(p.annotation)), None)
        self._context = next((p for p in self._all[:1] if _is_context(p.annotation)), None)
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in self._all)
        self.parameters = {
            p.name: p
            for p in self._all
            if p.name != self._info and p is not self._context
            if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        }

    def bind(self, entry: Entry) -> None:
        """Tell `entry` how to hand each argument to the function."""
        self._bind(entry, self.parameters.values())
        entry.positional = [p.name for p in self._all if p.kind is p.POSITIONAL_ONLY]
        for name, parameter in self.parameters.items():
            if field := _field(parameter):
                if isinstance(field.validation_alias, str):
                    entry.aliases[field.validation_alias] = name
                if not field.is_required():
                    entry.defaults[name] = field

    def bind_whole(self, entry: Entry, *, convert: bool) -> None:
        """The same, where the first parameter takes all the arguments."""
        first = list(self.parameters.values())[:1]
        if not first and not self._takes_any:
            raise ValueError("a dispatcher takes the tool's name and then its arguments")
        self._bind(entry, first if convert else ())
        for whole in first:
            entry.whole, entry.as_text = whole.name, whole.annotation is str
            in_order = self._all[: self._all.index(whole) + 1]
            entry.positional = [p.name for p in in_order if p.kind is not p.KEYWORD_ONLY]

    def _bind(self, entry: Entry, converted: Iterable[Parameter]) -> None:
        entry.info_parameter = self._info
        hints = {p.name: p.annotation for p in converted}
        if self._context:
            entry.context_parameter = self._context.name
            hints[self._context.name] = next(iter(get_args(self._context.annotation)), Any)
        for name, hint in hints.items():
            _check_defined(name, hint)
        entry.types = {name: hint for name, hint in hints.items() if not _is_json(hint)}
        if self._context and self._context.name in entry.types:
            _check_context(entry.types[self._context.name])

    def needs(self, name: str) -> bool:
        if not (parameter := self.parameters.get(name)):
            return True
        field = _field(parameter)
        return bool(field.is_required() if field else parameter.default is EMPTY)

    def schema(self, descriptions: Mapping[str, str]) -> JsonObject:
        from pydantic import PydanticUserError, TypeAdapter
        from pydantic.json_schema import GenerateJsonSchema

        from sandbox.tools.hints import for_pydantic

        class Untitled(GenerateJsonSchema):
            ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

            def field_title_should_be_set(self, schema: object) -> bool:
                return False

        shape: Any = lambda: None  # noqa: E731 - pydantic reads only its signature
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in self.parameters.values()]
        shape.__signature__ = inspect.Signature(parameters)
        hints = {p.name: p.annotation for p in parameters if p.annotation is not EMPTY}
        try:
            shape.__annotations__ = {name: for_pydantic(hint) for name, hint in hints.items()}
            schema = TypeAdapter(shape).json_schema(schema_generator=Untitled)
        except (PydanticUserError, NameError) as error:
            for name, hint in hints.items():
                _check_defined(name, hint)
            raise ValueError(
                f"a type hint has no JSON form: {str(error).splitlines()[0][:120]}"
            ) from None
        for name, part in schema["properties"].items():
            part.pop("title", None)
            if name in descriptions:
                part.setdefault("description", descriptions[name])
        return schema

    def check(self, schema: JsonObject, filled: set[str]) -> None:
        """Make sure that whatever passes the schema can be handed to the function."""
        properties = schema.get("properties", {})
        if self._info in properties:
            raise ValueError(f"{self._info!r} is a CallInfo: take it out of the schema")
        if admits_more(schema) and not self._takes_any:
            raise ValueError("the schema admits extra arguments, but the function has no **kwargs")
        for name in properties:
            if name not in self.parameters and not self._takes_any:
                raise ValueError(
                    f"the schema has {name!r}, which the function does not take."
                    + did_you_mean(name, self.parameters)
                )
        is_flat = not {"$ref", "allOf", "anyOf", "oneOf"} & schema.keys()
        for name, parameter in self.parameters.items():
            if is_flat:
                _check(
                    parameter, properties.get(name), name in (*schema.get("required", ()), *filled)
                )

    def defaults(self, schema: JsonObject) -> JsonObject:
        return {
            name: default
            for name in schema.get("properties", {})
            if name in self.parameters
            for default in _json_default(self.parameters[name])
        }


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    """Less those that `partial` has bound, which are not the model's to choose."""
    bound = getattr(function, "keywords", ())
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    return [p for p in signature.parameters.values() if p.name not in bound]


def _resolved(parameter: Parameter, function: Callable[..., Any]) -> Parameter:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return parameter.replace(annotation=EMPTY)  # like the return hint, these are not used
    hint = parameter.annotation
    with _resolving(parameter.name):
        if any(map(_is_quoted, fields.parts(hint))):
            inner = inspect.unwrap(getattr(function, "func", function))
            scope = getattr(inner, "__globals__", None) or vars(sys.modules[function.__module__])
            hint = fields.evaluated(hint, scope, getattr(inner, "__type_params__", ()))
        _evaluate_missing(hint)
    return parameter.replace(annotation=hint)


def _is_quoted(hint: object) -> bool:
    return isinstance(hint, str | ForwardRef) and not getattr(hint, "__globals__", None)


def _evaluate_missing(hint: object) -> None:
    """Raises the error that Python put off. In `Annotated`, it would cost a limit unnoticed."""
    if isinstance(hint, ForwardRef) and not _is_quoted(hint):
        hint.evaluate()
    for note in getattr(hint, "__metadata__", ()):
        # A note such as `Field(gt=LIMIT)` may keep it anywhere, but shows it.
        if not isinstance(note, str) and (found := re.search(r"ForwardRef\(('.*?')", repr(note))):
            raise NameError(f"name {found[1]} is not defined")
    for argument in get_args(hint):
        _evaluate_missing(argument)


def _check_defined(name: str, hint: Any) -> None:
    """What is missing may lie deeper: in a field of a class, or behind an alias."""
    with _resolving(name):
        if not _is_json(hint):
            from pydantic import PydanticUserError, TypeAdapter

            from sandbox.tools.hints import for_pydantic

            # pydantic warns of a Field that stands outside a signature.
            bare = get_args(hint)[0] if get_origin(hint) is Annotated else hint
            with suppress(PydanticUserError):
                TypeAdapter(for_pydantic(bare)).rebuild()


@contextmanager
def _resolving(name: str) -> Iterator[None]:
    try:
        yield
    except (NameError, AttributeError, TypeError) as error:
        raise ValueError(
            f"the type hint of {name!r} cannot be resolved: {str(error).splitlines()[0]}. "
            "What it names must exist at run time, not only under TYPE_CHECKING."
        ) from None


def _check(parameter: Parameter, part: Json, is_certain: bool) -> None:
    name = parameter.name
    if part is None and parameter.default is EMPTY:
        raise ValueError(f"the function needs {name!r}, which the schema lacks")
    if not isinstance(part, dict):
        return
    if parameter.default is EMPTY and not is_certain:
        raise ValueError(
            f"the function needs {name!r}: list it as required, or give it a default that fits"
        )
    fitting = _FITTING_TYPES.get(get_origin(parameter.annotation) or parameter.annotation)
    if fitting and isinstance(part.get("type"), str) and part["type"] not in fitting:
        hint = inspect.formatannotation(parameter.annotation)
        raise ValueError(f"{name!r} is {part['type']} in the schema, but {hint} in the function")
    for default in _json_default(parameter):
        if default is not None and part.get("default", default) != default:
            raise ValueError(
                f"{name!r} defaults to {part['default']!r} in the schema, "
                f"but to {default!r} in the function"
            )


def _json_default(parameter: Parameter) -> list[Json]:
    """The default as JSON in a list of one, or an empty list."""
    try:
        return [json.loads(json.dumps(parameter.default, allow_nan=False))]
    except TypeError, ValueError:
        return []


def _field(parameter: Parameter) -> Any:
    """pydantic's view of a parameter, where it has a Field or cannot be left out by name."""
    notes = (parameter.default, *getattr(parameter.annotation, "__metadata__", ()))
    if parameter.kind is not parameter.POSITIONAL_ONLY and not any(
        hasattr(note, "get_default") for note in notes
    ):
        return None
    from pydantic.fields import FieldInfo

    if parameter.default is EMPTY:
        return FieldInfo.from_annotation(parameter.annotation)
    return FieldInfo.from_annotated_attribute(parameter.annotation, parameter.default)


def _is_context(annotation: object) -> bool:
    kind = get_origin(annotation) or annotation
    package = getattr(kind, "__module__", "").partition(".")[0]
    return (package, getattr(kind, "__name__", "")) in _CONTEXTS


def _check_context(hint: Any) -> None:
    from pydantic import PydanticUserError, TypeAdapter

    from sandbox.tools.hints import for_pydantic

    try:
        TypeAdapter(for_pydantic(hint))
    except PydanticUserError:
        raise ValueError(
            f"its {inspect.formatannotation(hint)} cannot be made from the run's context, which "
            "is JSON. Keep clients and connections in the tool's module."
        ) from None


def _is_info(annotation: object) -> bool:
    return annotation is CallInfo or CallInfo in get_args(annotation)


def _is_json(annotation: object, within: tuple[object, ...] = ()) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        marks = ("__get_pydantic_core_schema__", "strip_whitespace")  # of what changes a value
        validates = any(hasattr(note, mark) for note in arguments[1:] for mark in marks)
        return _is_json(arguments[0], within) and not validates
    if origin is Literal:
        return all(_is_json(type(value)) for value in arguments)
    if origin is dict and arguments and arguments[0] not in (str, Any):
        return False
    if origin in (list, dict, Union, types.UnionType):
        return all(_is_json(argument, within) for argument in arguments)
    if origin in (typing.Required, typing.NotRequired):
        return _is_json(arguments[0], within)
    if typing.is_typeddict(annotation):
        hints = typing.get_type_hints(annotation, include_extras=True).values()
        return annotation in within or all(_is_json(each, (*within, annotation)) for each in hints)
    return annotation in (EMPTY, Any, object, None, types.NoneType, *_FITTING_TYPES)
