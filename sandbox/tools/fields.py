"""The hints of a script's classes, which cannot be looked up where the script has not run."""

import dataclasses
import sys
import typing
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable, Iterable, Iterator
from types import EllipsisType, SimpleNamespace
from typing import Any, ClassVar, Literal, NewType, TypeAliasType, get_args, get_origin

from sandbox.tools.variables import is_imported

type Hints = dict[str, Any]


def needed_by(hints: Iterable[object]) -> dict[object, Hints]:
    """The classes and aliases that arguments of these types are made of, with hints resolved."""
    needed: dict[object, Hints] = {}
    waiting = list(hints)
    while waiting:
        for part in parts(waiting.pop()):
            if isinstance(part, type | TypeAliasType) and part not in needed:
                needed[part] = _fields(part)
                waiting += [*needed[part].values(), *getattr(part, "__bases__", ())]
    return needed


def parts(hint: Any) -> Iterator[Any]:
    """The hint and all that it is written with, less notes and literals."""
    yield hint
    inner: Iterable[object] = ()
    if hasattr(hint, "__metadata__"):
        inner = get_args(hint)[:1]
    elif isinstance(hint, list):
        inner = hint
    elif isinstance(hint, dataclasses.InitVar):
        inner = [hint.type]
    elif isinstance(hint, NewType):
        inner = [hint.__supertype__]
    elif get_origin(hint) not in (None, Literal, hint):  # Generic is its own origin
        inner = [get_origin(hint), *get_args(hint)]
    for each in inner:
        yield from parts(each)


def evaluated(hint: object, scope: Hints, parameters: tuple[object, ...]) -> Any:
    """With values in place of text, at any depth."""
    holder = SimpleNamespace(__annotations__={"hint": hint}, __type_params__=parameters)
    return typing.get_type_hints(holder, scope, include_extras=True)["hint"]


def written(source: object, read: Callable[..., Hints] = get_annotations) -> Hints:
    try:
        return read(source, format=Format.FORWARDREF)
    except Exception:  # a faulty hint, such as `"Node" | None`, does not keep code from running
        return {}


def spare(kind: type) -> Hints:
    """For a class that no argument is made of. A hint that could bring code along becomes text."""
    hints = written(kind)
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple):  # these hold their hints anyway
        return hints
    return {
        name: hint if all(map(_is_harmless, parts(hint))) else _text(kind, name)
        for name, hint in hints.items()
    }


def _is_harmless(part: Any) -> bool:
    if isinstance(part, ForwardRef) or hasattr(part, "__metadata__"):
        return False
    if get_origin(part) is Literal:
        return all(_is_harmless(type(value)) for value in get_args(part))
    if isinstance(part, type | TypeAliasType | NewType):
        return _is_typed_dict(part) or _stays(part)
    is_syntax = isinstance(part, str | list | EllipsisType | None)
    return is_syntax or get_origin(part) is not None or type(part).__module__ == "typing"


def _is_typed_dict(kind: object) -> bool:
    return hasattr(kind, "__required_keys__")  # `typing` does not know that of `typing_extensions`


def _stays(kind: object) -> bool:
    """Whether the template takes it from its own import."""
    return is_imported(kind) and "<" not in getattr(kind, "__qualname__", "")


def _text(kind: type, name: str) -> str:
    return str(get_annotations(kind, format=Format.STRING)[name])


def complete(kind: Any) -> None:
    """pydantic puts off a class that names a later one, and would look for it in the template."""
    if getattr(kind, "__pydantic_complete__", True) or _stays(kind):
        return
    if dataclasses.is_dataclass(kind):
        from pydantic.dataclasses import rebuild_dataclass

        rebuild_dataclass(kind, raise_errors=False, _parent_namespace_depth=0)  # type: ignore[arg-type]
    else:
        kind.model_rebuild(raise_errors=False, _parent_namespace_depth=0)


def _fields(kind: Any) -> Hints:
    if isinstance(kind, TypeAliasType):
        return _resolved(kind, {"value": kind.__value__}, {})
    if not (dataclasses.is_dataclass(kind) or _is_typed_dict(kind) or issubclass(kind, tuple)):
        return {}
    hints = {name: hint for name, hint in written(kind).items() if not _is_unset(kind, name)}
    return _resolved(kind, hints, dict(vars(kind)))


def _is_unset(kind: type, name: str) -> bool:
    """pydantic leaves such a field to `__post_init__`."""
    field = getattr(kind, "__dataclass_fields__", {}).get(name)
    return bool(
        field and not field.init and field.default is field.default_factory is dataclasses.MISSING
    )


def _resolved(owner: Any, hints: Hints, members: Hints) -> Hints:
    """Less those that pydantic does not read. What it needs was checked with the signature."""
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    # A field such as `date: date = None` is not its own type.
    inside = {name: member for name, member in members.items() if name not in hints}
    scope = module | inside | {owner.__name__: owner}
    resolved = {}
    for name, hint in hints.items():
        try:
            value = evaluated(hint, scope, owner.__type_params__)
        except Exception:  # nosec B112  # it travels as it was written
            continue
        if get_origin(value) is not ClassVar:
            resolved[name] = value
    return resolved
