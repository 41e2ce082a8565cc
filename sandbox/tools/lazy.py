"""Pickles what Python evaluates lazily as its value, without the scope that it was written in.

That scope holds all of a script's globals, which must stay in the host.
"""

import sys
import uuid
from annotationlib import Format, ForwardRef, call_annotate_function, call_evaluate_function
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from types import FunctionType
from typing import Any, NewType, ParamSpec, TypeAliasType, TypeVar, TypeVarTuple

from sandbox.tools import fields, rebuilt
from sandbox.tools.variables import is_imported

type Reduced = tuple[Any, ...]  # as `__reduce__` returns it

_STARS: dict[type, str] = {TypeVar: "", TypeVarTuple: "*", ParamSpec: "**"}


class Reducer:
    """For one pickle, of a tool whose arguments are converted to `types`."""

    def __init__(self, types: Iterable[object] = ()) -> None:
        self._needed = fields.needed_by(types)
        self._mark = uuid.uuid4().hex
        self._parameters: dict[object, tuple[TypeAliasType, int]] = {}

    def reduce(self, value: Any, usual: Callable[[Any], Any]) -> Any:
        """`usual` is cloudpickle's reducer, which this one corrects."""
        kind = type(value)
        if kind is ForwardRef:
            return _reference(value)
        if kind is FunctionType:
            return _function(value, usual)
        if issubclass(kind, type):
            return self._class(value, usual)
        if kind is NewType and not _has_home(value):
            return NewType, (value.__name__, value.__supertype__)
        if kind is TypeAliasType and not _has_home(value):
            return self._alias(value)
        if issubclass(kind, tuple(_STARS)) and not _has_home(value):
            return self._parameter(value)
        return usual(value)

    def _class(self, kind: type, usual: Callable[[Any], Any]) -> Any:
        fields.complete(kind)
        reduced = usual(kind)
        if reduced is NotImplemented or not reduced[2:]:  # it goes by name
            return reduced
        make, (*arguments, tracked_as, extra), (members, _), *_ = reduced
        members.pop("__annotations_cache__", None)
        if "__pydantic_parent_namespace__" in members:  # all the locals around a model
            members["__pydantic_parent_namespace__"] = None
        if hints := fields.spare(kind) | self._needed.get(kind, {}):
            members["__annotations__"] = hints
        if "__dataclass_fields__" in members:
            members["__dataclass_fields__"] = {
                name: self._field(kind, field)
                for name, field in members["__dataclass_fields__"].items()
            }
        # Tools of one template would share the class, with the methods and globals of the last.
        return make, (*arguments, tracked_as + self._mark, extra), *reduced[2:]

    def _field(self, kind: type, field: Any) -> Any:
        """pydantic reads a dataclass's hint from the field, which may be that of a base."""
        owner = next(
            base
            for base in reversed(kind.__mro__)
            if vars(base).get("__dataclass_fields__", {}).get(field.name) is field
        )
        field = copy(field)
        field.type = self._needed.get(owner, {}).get(field.name, field.type)
        return field

    def _alias(self, alias: TypeAliasType) -> Reduced:
        name, parameters = alias.__name__, alias.__type_params__
        parts = [*self._needed.get(alias, {}).values()] or [
            call_evaluate_function(alias.evaluate_value, Format.FORWARDREF)
        ]
        if parameters and not isinstance(alias.evaluate_value, FunctionType):  # made by a call
            return partial(TypeAliasType, type_params=parameters), (name, alias.__value__)
        # The statement makes parameters of its own, and the value must refer to those.
        self._parameters |= {each: (alias, index) for index, each in enumerate(parameters)}
        declared = ", ".join(_declaration(each, parts) for each in parameters)
        head = f"{name}[{declared}]" if declared else name
        return _lazily(rebuilt.alias, (head, alias.__module__), parts)

    def _parameter(self, parameter: Any) -> Reduced:
        if parameter in self._parameters:
            return rebuilt.parameter_of, self._parameters[parameter]
        parts: list[object] = []
        return _lazily(rebuilt.parameter, (_declaration(parameter, parts),), parts)


def _reference(reference: ForwardRef) -> Reduced:
    try:
        # With no locals, a field such as `date: date` is not taken for its own type.
        return rebuilt.same, (reference.evaluate(locals={}),)
    except Exception:
        make = partial(ForwardRef, module=reference.__forward_module__)
        return make, (reference.evaluate(format=Format.STRING),)


def _function(function: FunctionType, usual: Callable[[Any], Any]) -> Any:
    if function.__code__.co_name == "__annotate__":  # as `update_wrapper` leaves on an object
        return partial, (rebuilt.same, fields.written(function, call_annotate_function))
    try:
        return usual(function)
    except Exception:  # cloudpickle evaluates the hints, so it gets a twin whose hints are ready
        twin = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        for name in ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict"):
            setattr(twin, f"__{name}__", getattr(function, f"__{name}__"))
        twin.__annotations__ = fields.written(function)
        return usual(twin)


def _has_home(value: Any) -> bool:
    return is_imported(value) and vars(sys.modules[value.__module__]).get(value.__name__) is value


def _declaration(parameter: Any, parts: list[Any]) -> str:
    """A type parameter as source text. The values that it refers to are added to `parts`."""
    text = _STARS[type(parameter)] + str(parameter.__name__)
    for part, form in ("bound", ": {}"), ("constraints", ": (*{},)"), ("default", " = {}"):
        evaluate = getattr(parameter, f"evaluate_{part}", None)
        if evaluate and (part != "default" or parameter.has_default()):
            text += form.format(f"_parts_[{len(parts)}]")
            parts.append(call_evaluate_function(evaluate, Format.FORWARDREF))
    return text


def _lazily(
    make: Callable[..., object], arguments: tuple[object, ...], parts: list[Any]
) -> Reduced:
    """The parts follow the object, since they may refer to it."""
    empty: list[object] = []
    return make, (*arguments, empty), (empty, parts), None, None, rebuilt.fill
