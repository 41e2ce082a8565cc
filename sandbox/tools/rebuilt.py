"""Makes again, in the template, the hints that `lazy` has pickled. It imports nothing."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeAliasType


def same(value: object, format: object = None) -> object:
    """With `value` bound, it also serves as an `__annotate__` function."""
    return value


def alias(head: str, module: str | None, parts: list[object]) -> Any:
    """Only the statement makes an alias that is lazy, and so can refer to itself."""
    made: dict[str, Any] = {}
    scope = {"__name__": module, "_parts_": parts}
    exec(f"type {head} = _parts_[0]", scope, made)  # nosec B102  # the host wrote it
    return made.popitem()[1]


def parameter(declaration: str, parts: list[object]) -> object:
    return parameter_of(alias(f"_[{declaration}]", None, parts), 0)


def parameter_of(generic: TypeAliasType, index: int) -> object:
    return generic.__type_params__[index]


def fill(_made: object, state: tuple[list[object], list[object]]) -> None:
    empty, parts = state
    empty[:] = parts
