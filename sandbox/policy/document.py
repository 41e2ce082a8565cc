"""Reads YAML as plain JSON data, and remembers the line of every key."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from sandbox.errors import PolicyError
from sandbox.models import Json, JsonObject
from sandbox.text import NOT_TEXT, size

Where = tuple[str | int, ...]

MAX_BYTES = 2_000_000
MAX_EVENTS = 100_000  # with aliases written out
MAX_REPEATED = 2_000_000  # characters that aliases stand for
MAX_DEPTH = 64

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_PLAIN_BACKSLASH = "Inside single quotes a backslash is plain text."
_QUOTE_IT = "If this is a condition or other text, put it in single quotes."


class Document:
    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self.name = str(path)
        self.sources: tuple[Path, ...] = (path.absolute(),)
        self.places: dict[Where, tuple[str, int]] = {}  # the file and line of each key
        self.content = content = self._read(path) if content is None else content
        self.digest = hashlib.sha256(content).hexdigest()
        stream = iter(self._parse(content))
        first = next(stream, None)
        self.data: Json = {} if first is None else self._build(first, stream, ())
        if (extra := next(stream, None)) is not None:
            raise self._at(extra, "a second YAML document starts here. Remove the '---' above it.")

    def place(self, where: Where) -> tuple[str, int]:
        """The file and line of this key, or of its nearest parent."""
        while where and where not in self.places:
            where = where[:-1]
        return self.places.get(where, (self.name, 1))

    def line(self, where: Where) -> int:
        return self.place(where)[1]

    def cite(self, where: Where) -> str:
        """Such as "line 7", or "line 7 of base.yaml" for a key of a base."""
        name, line = self.place(where)
        return f"line {line}" if name == self.name else f"line {line} of {Path(name).name}"

    def locate(self, where: Where, message: str) -> str:
        name, line = self.place(where)
        return f"{name}:{line}: {message}"

    def error(self, where: Where, message: str) -> PolicyError:
        return PolicyError(self.locate(where, message))

    def convert[T](self, where: Where, convert: Callable[[Any], T]) -> T:
        """The value at `where`, converted. A ValueError gains its file and line."""
        value = self.data
        for key in where:
            value = value[key]
        try:
            return convert(value)
        except ValueError as error:
            raise self.error(where, str(error)) from None

    def _at(self, event: Any, message: str) -> PolicyError:
        return PolicyError(f"{self.name}:{event.start_mark.line + 1}: {message}")

    def _read(self, path: Path) -> bytes:
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except FileNotFoundError:
            raise PolicyError(f"{path}: no such file. `sandbox init` writes a policy.") from None
        except OSError as error:
            raise PolicyError(f"{path}: cannot be read: {error.strerror}.") from None
        if len(content) > MAX_BYTES:
            raise self.error((), f"the file is larger than {size(MAX_BYTES)}.")
        return content

    def _parse(self, content: bytes) -> list[Any]:
        try:
            return self._expand(YAML(typ="safe", pure=True).parse(content))
        except ReaderError as error:
            line = _line_of(content, error.position)
            problem = f"this is not UTF-8 text ({error.reason}). Save the file as UTF-8."
        except MarkedYAMLError as error:
            line = error.problem_mark.line + 1
            problem = f"this is not valid YAML: {error.problem}. {_advice(error, content)}"
        except ValueError, OverflowError:  # the library lets these through, with no position
            line = _line_of(content, max(content.find(b"\\U"), 0))
            problem = f"an escape stands for no character. {_PLAIN_BACKSLASH}"
        except AssertionError:
            line = _line_of(content, max(content.find(b"%YAML"), 0))
            problem = "there is no such version of YAML. Remove this line."
        raise PolicyError(f"{self.name}:{line}: {problem}")

    def _expand(self, stream: Iterable[Any]) -> list[Any]:
        """The events that carry data, with each alias replaced by what it names."""
        flat: list[Any] = []
        opened: list[int] = []
        anchors: dict[str, slice] = {}
        repeated = 0
        for event in stream:
            start = len(flat)
            if NOT_TEXT.search(getattr(event, "value", "")):
                event.value = self._joined(event)
            if isinstance(event, events.AliasEvent):
                if event.anchor not in anchors:
                    raise self._at(event, f"*{event.anchor} names no anchor. {_QUOTE_IT}")
                flat += flat[anchors[event.anchor]]
                repeated += sum(len(getattr(each, "value", "")) for each in flat[start:])
            elif isinstance(event, events.CollectionStartEvent):
                opened.append(start)
                flat.append(event)
            elif isinstance(event, events.ScalarEvent | events.CollectionEndEvent):
                flat.append(event)
                start = start if isinstance(event, events.ScalarEvent) else opened.pop()
                if flat[start].anchor:
                    anchors[flat[start].anchor] = slice(start, len(flat))
            if len(flat) > MAX_EVENTS or repeated > MAX_REPEATED or len(opened) > MAX_DEPTH:
                raise self._at(
                    event, "the file is nested too deeply, is too long, or repeats too much."
                )
        return flat

    def _joined(self, event: Any) -> str:
        """JSON writers spell an emoji as two escapes. Half of a pair, or a NUL, is no text."""
        text: str = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if NOT_TEXT.search(text):
            raise self._at(event, f"an escape stands for no character. {_PLAIN_BACKSLASH}")
        return text

    def _build(self, event: Any, stream: Iterator[Any], where: Where) -> Json:
        if event.ctag is not None:
            # Left alone, `deny: ! within(...)` would lose its negation.
            raise self._at(event, f"YAML reads a leading '!' as a tag, and drops it. {_QUOTE_IT}")
        if len(where) > MAX_DEPTH:
            raise self._at(event, "the file is nested too deeply.")
        if isinstance(event, events.ScalarEvent):
            return _plain(event.value) if event.style is None else event.value
        if isinstance(event, events.MappingStartEvent):
            return self._mapping(stream, where)
        items: list[Json] = []
        for item in _until_end(stream):
            self.places[*where, len(items)] = self.name, item.start_mark.line + 1
            items.append(self._build(item, stream, (*where, len(items))))
        return items

    def _mapping(self, stream: Iterator[Any], where: Where) -> JsonObject:
        own: JsonObject = {}
        for key in _until_end(stream):
            if not isinstance(key, events.ScalarEvent) or key.ctag is not None:
                raise self._at(key, f"a key must be plain text. {_QUOTE_IT}")
            place = (*where, key.value)
            if key.value in own:
                first = self.line(place)
                raise self._at(key, f"{key.value!r} is already set on line {first}. Keep one.")
            self.places[place] = self.name, key.start_mark.line + 1
            own[key.value] = self._build(next(stream), stream, place)
        merged = own.pop("<<", {})
        if not isinstance(merged, dict):
            raise self.error((*where, "<<"), "'<<' takes one mapping, such as *defaults.")
        # A list that replaced a merged one would silently drop its rules or hidden paths.
        for name in merged.keys() & own.keys():
            if isinstance(merged[name], list | dict):
                raise self.error((*where, name), f"{name!r} would replace the one from '<<'.")
        return merged | own


def _until_end(stream: Iterator[Any]) -> Iterator[Any]:
    while not isinstance(event := next(stream), events.CollectionEndEvent):
        yield event


def _line_of(content: bytes, position: int) -> int:
    return content.count(b"\n", 0, position) + 1


def _plain(text: str) -> Json:
    """Only what JSON would read as a number is one, so `no`, `007` and dates stay text."""
    return json.loads(text) if _NUMBER.fullmatch(text) else _WORDS.get(text.lower(), text)


def _advice(error: MarkedYAMLError, content: bytes) -> str:
    if (at := content.find("\N{NO-BREAK SPACE}".encode())) >= 0:
        return f"Line {_line_of(content, at)} has a no-break space. Use a plain one."
    if "'\\t'" in error.problem:
        return "Use spaces, not tabs."
    if "'`'" in error.problem:
        return "If this is a Markdown fence, remove it."
    if "double-quoted" in (error.context or ""):
        return _PLAIN_BACKSLASH
    start = f" from line {error.context_mark.line + 1} on" if error.context_mark else ""
    return f"Check the indentation, brackets and quotes{start}. {_QUOTE_IT}"
