"""Type hints, made fit for pydantic. Workers import this only for a tool with rich types."""

import operator
import types
import typing
from functools import reduce
from typing import Annotated, Any, get_args, get_origin

import typing_extensions
from pydantic import Field


def for_pydantic(hint: Any, twins: dict[type, Any] | None = None) -> Any:
    """Text in `Annotated` becomes a description, also within a TypedDict."""
    twins = {} if twins is None else twins
    origin, arguments = get_origin(hint), get_args(hint)
    if typing.is_typeddict(hint):
        return twins.get(hint) or _twin(hint, twins)
    if origin is Annotated:
        return Annotated[for_pydantic(arguments[0], twins), *map(_described, arguments[1:])]
    inner = tuple(for_pydantic(argument, twins) for argument in arguments)
    if all(map(operator.is_, inner, arguments, strict=False)):
        return hint
    if origin is types.UnionType:
        return reduce(operator.or_, inner)
    return origin[inner if inner[1:] else inner[0]]


def _described(note: object) -> object:
    text = note.documentation if isinstance(note, typing_extensions.Doc) else note
    return Field(description=text) if isinstance(text, str) else note


def _twin(hint: Any, twins: dict[type, Any]) -> Any:
    """A copy whose fields have such hints."""
    make: Any = typing_extensions.TypedDict
    twin = twins[hint] = make(hint.__name__, {})  # filled afterwards, since it may hold itself
    fields = typing.get_type_hints(hint, include_extras=True)
    twin.__annotations__ = {name: for_pydantic(field, twins) for name, field in fields.items()}
    for name in ("__required_keys__", "__optional_keys__", "__doc__", "__pydantic_config__"):
        if hasattr(hint, name):
            setattr(twin, name, getattr(hint, name))
    return twin
