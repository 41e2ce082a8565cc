"""What a tool gives back: as plain JSON, and cut to size. Workers import this."""

import io
import json
from enum import Enum

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Every cut says so in these words. By them, the host finds the halves of a secret that was split.
CUT = "\n[Cut at the output limit.]\n"

to_json = json.JSONEncoder(ensure_ascii=False).encode


def cut(text: str, room: int, *, keep_end: bool = False) -> str:
    """Make `text` fit into about `room` bytes of JSON."""
    data = text.encode(errors="replace")
    kept = len(data)
    while kept and (size := len(to_json(text).encode(errors="replace"))) > room + len(CUT) + 4:
        kept = min(kept * room // size, kept - 1 - kept // 50)
        tail = kept // 2 if keep_end else 0
        ends = data[: kept - tail], data[len(data) - tail :]
        text = CUT.join(end.decode(errors="ignore") for end in ends)
    return text


class Capture(io.RawIOBase):
    """Takes any amount of output, and keeps its two ends: errors and summaries come last."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._kept = bytearray()

    def write(self, data: Any) -> int:
        self._kept += data
        # More than fits is kept at each end, so that `cut` removes the seam.
        spare = self._room + 2 * len(CUT)
        if len(self._kept) > 2 * spare:
            del self._kept[spare:-spare]
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1  # which leads nowhere in a worker

    def as_stream(self) -> io.TextIOWrapper[Any]:
        buffer: Any = self
        return io.TextIOWrapper(buffer, "utf-8", "replace", "\n", write_through=True)

    def take(self) -> str:
        text, self._kept = self._kept.decode(errors="replace"), bytearray()
        return cut(text, self._room, keep_end=True)


def plain(value: Any) -> Any:
    """The JSON form of the kinds of value that tools commonly return."""
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, dict):
        return {_key(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(_simpler(value))


def _key(key: object) -> object:
    simple = plain(key)
    return str(key) if isinstance(simple, list | dict) else simple


def _simpler(value: Any) -> object:
    if isinstance(value, bytes):
        return value.decode()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    for method in ("isoformat", "to_dict", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    if hasattr(value, "keys"):
        return dict(value)
    if hasattr(value, "__iter__") and type(value).__str__ is vars(object)["__str__"]:
        return list(value)
    if str(value) == object.__repr__(value):
        raise TypeError(f"the tool returned a {type(value).__name__}, which has no JSON form")
    return str(value)
