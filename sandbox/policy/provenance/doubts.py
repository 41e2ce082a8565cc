"""Why a call with effects may be the work of injected text, in words for the person asked."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from sandbox.models import Call, Json, JsonObject
from sandbox.policy.addresses import mailbox
from sandbox.policy.model import ToolPolicy
from sandbox.policy.provenance.memory import Memory
from sandbox.policy.provenance.trust import Trusted
from sandbox.policy.provenance.values import MAX_VALUE, declared_fields, leaves, split

MAX_DOUBTS = 5
_MOST_NAMED = 5  # sources in one sentence

_BETWEEN_ADDRESSES = re.compile(r'[,;](?![^"]{0,200}" ?<)')  # but not in "Lee, Ann" <...>
_NAME_BESIDE = re.compile(r"(?:^|(?<=[,;]))[^,;<@]*+(?!@)")


def examine(
    tool: ToolPolicy, schema: JsonObject, call: Call, memory: Memory, trust: Sequence[Trusted]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The doubts about a call, and what vouched for its values. With no doubt, it may go ahead."""
    check = _Check(tool, schema, memory, trust, vouched=[])
    with memory.lock:
        memory.catch_up()
        if not memory.untrusted:
            return (), ()
        return _first_few(check.doubts(call)), _first_few(check.vouched)


def _first_few(sentences: Iterable[str]) -> tuple[str, ...]:
    found = tuple(islice(sentences, MAX_DOUBTS + 1))
    return found if len(found) <= MAX_DOUBTS else (*found[:-1], "There is more of this kind.")


@dataclass(frozen=True, slots=True)
class _Check:
    tool: ToolPolicy
    schema: JsonObject
    memory: Memory
    trust: Sequence[Trusted]
    vouched: list[str]  # filled as `doubts` goes through the values

    def doubts(self, call: Call) -> Iterator[str]:
        from sandbox.policy.provenance.links import links  # slow to import, and often unused

        tool, memory = self.tool, self.memory
        read = f"This run has read untrusted text ({_listed(memory.untrusted)})"
        if memory.private:
            private = _listed(memory.private)
            yield f"{read} and private data ({private}), which this call could pass on."
        if not (tool.destinations or tool.about):
            yield f"{read}, which may have asked for this call."
            return
        has_destination = False
        for name, argument in call.arguments.items():
            named, rest = split({name: argument}, tool.destinations)
            destinations = _destinations(named, self.schema, name)
            has_destination |= bool(destinations)
            if any(part is True for part in named):
                switch = f"this call switches on {name[:80]!r}"
                yield f"{read}, and {switch}, which nothing can vouch for."
            for written in destinations:
                addresses = _addresses(written)
                for address in addresses:
                    yield from self._unvouched(name, "destination", address)
                if addresses != [written]:  # the names beside them are free text
                    rest += _NAME_BESIDE.findall(written)
            if _declared(self.schema, name).get("default") == argument:  # the tool's author's text
                continue
            texts = leaves(rest, with_keys=True)
            for link in dict.fromkeys(link for text in texts for link in links(text)):
                yield from self._unvouched(name, "link", link)
        if has_destination:
            return
        if self._is_about_what_was_asked(call):
            self.vouched.append(f"You gave the {' and '.join(tool.about)} of this call.")
        else:
            yield f"{read}, and this call names no destination that could be checked."

    def _is_about_what_was_asked(self, call: Call) -> bool:
        values = list(leaves(split(call.arguments, self.tool.about)[0]))
        return self.memory.mentions.asked_for(
            values, lambda name: not any(self._unvouched("", "name", name))
        )

    def _user_vouches(self, argument: str, value: str) -> bool:
        if self.memory.user_vouches(value):
            return True
        fields = [path for path in self.tool.destinations if path.partition(".")[0] == argument]
        description = str(_declared(self.schema, argument).get("description", ""))
        # With two fields in one argument, it is not known here which of them holds the value.
        return bool(fields) and all(
            self.memory.mentions.names(value, self.tool.use, path.split(".")[-1], description)
            for path in fields
        )

    def _unvouched(self, argument: str, kind: str, value: str) -> Iterator[str]:
        from sandbox.policy.provenance.index import is_short  # slow to import, and often unused

        tool, memory = self.tool, self.memory
        checkable = len(value) <= MAX_VALUE
        shown = repr(value[:200]) + ("..." if len(value) > 200 else "")
        subject = f"A {kind}" if tool.is_sensitive(argument) else f"The {kind} {shown}"
        subject += f" in {argument[:80]!r}" if argument else ""
        if checkable and self._user_vouches(argument, value):
            self.vouched.append(f"{subject} is in what you wrote, or in the run's context.")
        elif checkable and any(entry.covers(value) for entry in self.trust):
            self.vouched.append(f"{subject} is covered by the policy's `trust`.")
        elif (in_result := checkable and memory.result_vouches(value)) and not tool.irreversible:
            self.vouched.append(f"{subject} is in a trusted result of an earlier call.")
        elif in_result:
            yield f"{subject} comes from a tool, not from you, and {tool.name} cannot be undone."
        elif sources := memory.seen_in(value[:200]):
            yield f"{subject} appears only in {_listed(sources)}, and not in anything you wrote."
        else:
            fault = "too short to check against what" if is_short(value) else "not in anything"
            yield (
                f"{subject} is {fault} you wrote, and this run has read "
                f"untrusted text ({_listed(memory.untrusted)})."
            )


def _destinations(named: list[Json], schema: JsonObject, name: str) -> list[str]:
    """The values, and any key that the model chose, as in {"ann@example.com": 20}."""
    values = dict.fromkeys(leaves(named))
    keys = dict.fromkeys(text for text in leaves(named, with_keys=True) if text not in values)
    declared = declared_fields(schema, name) if keys else set()
    return [*values, *(key for key in keys if key not in declared)]


def _declared(schema: JsonObject, name: str) -> JsonObject:
    declared = schema.get("properties", {}).get(name)
    return declared if isinstance(declared, dict) else {}


def _addresses(value: str) -> list[str]:
    """Each address of `ann@example.com, Bob <bob@example.com>`. Anything else is one value."""
    try:
        return [mailbox(part) for part in _BETWEEN_ADDRESSES.split(value)]
    except ValueError:
        return [value]


def _listed(sources: list[str]) -> str:
    """Of many, the first and the latest are named: an instruction is usually obeyed at once."""
    sources = list(dict.fromkeys(sources))
    if (left_out := len(sources) - _MOST_NAMED) > 1:
        sources[1 : 1 + left_out] = [f"{left_out} others"]
    return "; ".join(sources)
