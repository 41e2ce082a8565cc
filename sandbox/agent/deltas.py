"""Joins the deltas of a streamed chat message, without relying on their indexes or ids."""

import json

from sandbox.agent.tidy import without_nulls
from sandbox.models import Json, JsonObject

# Any other text is a label, which some providers repeat in every delta.
_PROSE = {"content", "refusal", "reasoning", "reasoning_content", "summary", "text", "thinking"}


class _Pieces(list[str]):
    """Text that is still growing."""


class StreamedMessage:
    def __init__(self) -> None:
        self._fields: JsonObject = {}
        self._calls: list[_StreamedCall] = []
        self._latest: dict[tuple[Json, Json], _StreamedCall] = {}  # by index, id, or both

    def add(self, delta: JsonObject) -> None:
        _merge(self._fields, {k: v for k, v in delta.items() if k != "tool_calls"})
        for piece in delta.get("tool_calls") or ():
            self._add_call(piece)

    def message(self) -> JsonObject:
        return {**_joined(self._fields), "tool_calls": [call.joined() for call in self._calls]}

    def _add_call(self, piece: JsonObject) -> None:
        index, call_id = piece.get("index"), piece.get("id") or None
        function = without_nulls(piece.get("function") or {})
        name, arguments = function.pop("name", ""), function.pop("arguments", "")
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)

        call = self._find(index, call_id, name)
        if call and name == call.name and call.is_repeated_by(arguments):
            arguments = ""  # sent once more, at the end of the stream
        elif call and call.is_over(name, arguments):
            name, call = name or call.name, None
        if call is None:
            self._calls.append(call := _StreamedCall())
        call.add(call_id, name, arguments)
        extras = {k: v for k, v in piece.items() if k not in ("index", "id", "function")}
        _merge(call.extras, {**extras, "function": function})
        for key in ((index, call_id), (index, None), (None, call_id), (None, None)):
            self._latest[key] = call

    def _find(self, index: Json, call_id: Json, name: str) -> _StreamedCall | None:
        if call := self._latest.get((index, call_id)):
            return call
        at_index = self._latest.get((index, None))
        if name:
            return at_index if at_index and not at_index.name else None
        if call := (call_id and self._latest.get((None, call_id))) or at_index:
            return call
        # With no name it goes on from the last delta, unless a new id follows a whole call.
        last = self._latest.get((None, None))
        return None if last and call_id and last.is_whole() else last


class _StreamedCall:
    def __init__(self) -> None:
        self.id: Json = None
        self.name = ""
        self.extras: JsonObject = {}
        self._arguments: list[str] = []
        self._named_last = False

    def add(self, call_id: Json, name: str, arguments: str) -> None:
        self.id = self.id or call_id
        if name != self.name:
            self.name += name
        self._named_last = bool(name)
        if arguments.strip() and self._arguments == ["{}"]:
            self._arguments.clear()  # a placeholder, which some gateways send first
        if arguments:
            self._arguments.append(arguments)

    def is_repeated_by(self, arguments: str) -> bool:
        return self._ends_before(arguments) and arguments == "".join(self._arguments)

    def is_over(self, name: str, arguments: str) -> bool:
        """Whether this delta starts another call, though its index and id are the same."""
        if name and name != self.name:
            return bool(self._arguments)
        announced = bool(name) or (self._named_last and self._arguments != ["{}"])
        return announced and self._ends_before(arguments)

    def _ends_before(self, arguments: str) -> bool:
        return arguments.startswith("{") and self.is_whole()

    def is_whole(self) -> bool:
        if not self._arguments or not self._arguments[-1].rstrip().endswith("}"):
            return False
        try:
            json.loads("".join(self._arguments))
        except ValueError:
            return False
        return True

    def joined(self) -> JsonObject:
        call: JsonObject = {"id": self.id, **_joined(self.extras)}
        call["function"] |= {"name": self.name, "arguments": "".join(self._arguments)}
        return call


def _merge(into: JsonObject, delta: JsonObject) -> None:
    for name, value in without_nulls(delta).items():
        so_far = into.get(name)
        if isinstance(value, str):
            if not isinstance(so_far, _Pieces):
                if value or so_far is None:
                    into[name] = _Pieces([value])
            elif name in _PROSE or so_far != [value]:
                so_far.append(value)
        elif isinstance(value, dict):
            into[name] = so_far if isinstance(so_far, dict) else {}
            _merge(into[name], value)
        elif isinstance(value, list):
            into[name] = so_far if type(so_far) is list else []
            _extend(into[name], value)
        else:
            into[name] = value


def _extend(blocks: list[Json], more: list[Json]) -> None:
    """A signed block of reasoning comes in pieces with one index, and must go back as one."""
    for block in more:
        if not isinstance(block, dict) or "index" not in block:
            blocks.append(block)
            continue
        last = _joined_labels(blocks[-1]) if blocks else None
        if last != _joined_labels(block):
            blocks.append({})
        _merge(blocks[-1], block)


def _joined_labels(block: Json) -> Json:
    return isinstance(block, dict) and [_joined(block.get(name)) for name in ("index", "type")]


def _joined(value: Json) -> Json:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, dict):
        return {name: _joined(part) for name, part in value.items()}
    return [_joined(part) for part in value] if isinstance(value, list) else value
