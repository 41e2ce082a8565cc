"""Why a call with effects may be the work of injected text, in words for the person asked."""

import re
from collections.abc import Iterator
from itertools import islice

from sandbox.models import Call, Json, JsonObject
from sandbox.policy.addresses import mailbox
from sandbox.policy.model import ToolPolicy
from sandbox.policy.provenance.memory import Memory
from sandbox.policy.provenance.values import declared_fields, leaves, split

MAX_DOUBTS = 5
MAX_VALUE = 4096  # characters: nothing longer is a destination or link that someone vouched for

_BETWEEN_ADDRESSES = re.compile(r'[,;](?![^"]{0,200}" ?<)')  # but not in "Lee, Ann" <...>
_NAME_BESIDE = re.compile(r"(?:^|(?<=[,;]))[^,;<@]*+(?!@)")


def doubts(tool: ToolPolicy, schema: JsonObject, call: Call, memory: Memory) -> tuple[str, ...]:
    """Empty when the call may go ahead."""
    with memory.lock:
        memory.catch_up()
        if memory.first_untrusted is None:
            return ()
        found = tuple(islice(_doubts(tool, schema, call, memory), MAX_DOUBTS + 1))
    return found if len(found) <= MAX_DOUBTS else (*found[:-1], "There is more of this kind.")


def _doubts(tool: ToolPolicy, schema: JsonObject, call: Call, memory: Memory) -> Iterator[str]:
    from sandbox.policy.provenance.links import links  # slow to import, and many runs never need it

    read = f"This run has read untrusted text ({memory.first_untrusted})"
    if memory.first_private:
        yield f"{read} and private data ({memory.first_private}), which this call could pass on."
    if not tool.destinations:
        yield f"{read}, which may have asked for this call."
        return
    has_destination = False
    for name, argument in call.arguments.items():
        named, rest = split({name: argument}, tool.destinations)
        destinations = _destinations(named, schema, name)
        has_destination |= bool(destinations)
        if any(part is True for part in named):
            yield f"{read}, and this call switches on {name[:80]!r}, which nothing can vouch for."
        for written in destinations:
            addresses = _addresses(written)
            for address in addresses:
                yield from _unvouched(tool, memory, name, "destination", address)
            if addresses != [written]:  # the names beside them are free text
                rest += _NAME_BESIDE.findall(written)
        if _is_default(schema, name, argument):  # the tool's author wrote it
            continue
        for link in dict.fromkeys(k for text in leaves(rest, with_keys=True) for k in links(text)):
            yield from _unvouched(tool, memory, name, "link", link)
    if not has_destination:
        yield f"{read}, and this call names no destination that could be checked."


def _unvouched(
    tool: ToolPolicy, memory: Memory, argument: str, kind: str, value: str
) -> Iterator[str]:
    from sandbox.policy.provenance.index import (
        is_short,  # slow to import, and many runs never need it
    )

    checkable = len(value) <= MAX_VALUE
    if checkable and memory.user_vouches(value):
        return
    in_result = checkable and memory.result_vouches(value)
    if in_result and not tool.irreversible:
        return
    shown = repr(value[:200]) + ("..." if len(value) > 200 else "")
    subject = f"A {kind}" if argument in tool.sensitive else f"The {kind} {shown}"
    subject += f" in {argument[:80]!r}"
    if in_result:
        yield f"{subject} comes from a tool, not from you, and {tool.name} cannot be undone."
    elif sources := memory.seen_in(value[:200]):
        yield f"{subject} appears {_places(sources)}, and not in anything you wrote."
    else:
        fault = "too short to check against what" if is_short(value) else "not in anything"
        yield (
            f"{subject} is {fault} you wrote, and this run has read "
            f"untrusted text ({memory.first_untrusted})."
        )


def _destinations(named: list[Json], schema: JsonObject, name: str) -> list[str]:
    """The values, and any key that the model chose, as in {"ann@example.com": 20}."""
    values = dict.fromkeys(leaves(named))
    keys = dict.fromkeys(text for text in leaves(named, with_keys=True) if text not in values)
    declared = declared_fields(schema, name) if keys else set()
    return [*values, *(key for key in keys if key not in declared)]


def _is_default(schema: JsonObject, name: str, argument: Json) -> bool:
    declared = schema.get("properties", {}).get(name)
    return isinstance(declared, dict) and declared.get("default") == argument


def _addresses(value: str) -> list[str]:
    """Each address of `ann@example.com, Bob <bob@example.com>`. Anything else is one value."""
    try:
        return [mailbox(part) for part in _BETWEEN_ADDRESSES.split(value)]
    except ValueError:
        return [value]


def _places(sources: list[str]) -> str:
    if len(sources) == 1:
        return f"only in {sources[0]}"
    return f"only in untrusted text, first in {sources[0]}"
