"""Every message between the host, a template and a worker.

The host first pickles a template's settings to its standard input (see `job.setup`). Nothing
that travels the other way is ever a pickle.
"""

from struct import Struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from sandbox.models import Call, Media

# On a template's control socket, a packet is a verb, the numbers of its format, and then any text.
# They are packed in binary because each page that a template touches is copied after each fork.
_VERB = 10  # bytes
CONTROL = {
    # From the host.
    b"fork": Struct(""),  # text: the scratch folder. The worker's channel and ruleset are attached.
    b"collect": Struct("i"),  # the pid of a worker whose group has been killed
    # From the template.
    b"confined": Struct(""),  # the seccomp listener is attached
    b"started": Struct(""),  # the tool is imported
    b"collected": Struct("iidq"),  # pid, exit code, CPU seconds, peak memory
    b"failed": Struct(""),  # text: why. Also from a worker that could not confine itself.
    # From a worker, which then closes this socket before it reads its call.
    b"ready": Struct("i"),  # its pid; text: its scratch folder
    b"": Struct(""),  # the other end has closed
}

# On a worker's channel, a message is its length in HEADER bytes and then JSON.
#   A call:  [arguments, [call id, run id, context, state of the approved file, tool's name]]
#   A reply: an object with the members of `ToolReply`, and each `Media` in its JSON form
HEADER = 8
MOST_PRINTED = 10_000  # bytes
MAX_DEPTH = 64
MOST_MEDIA, MOST_MEDIA_BYTES = 16, 10_000_000  # in one reply

GARBLED = "The tool's process sent a reply that makes no sense."
TOO_DEEP = f"The result is nested over {MAX_DEPTH} deep."

_LIMITS = (None, "timeout", "cpu", "memory", "processes", "disk")


class ToolReply:
    """What a tool says came of a call. It has the right form, but may hold anything."""

    def __init__(
        self,
        value: Any = None,
        *,
        failed: bool = False,
        refused: bool = False,
        cut: bool = False,
        limit: str | None = None,
        printed: str = "",
        media: Sequence[Media] = (),
    ) -> None:
        if limit not in _LIMITS or not isinstance(printed, str):
            raise ValueError(GARBLED)
        self.value = value  # JSON; if it failed, the error's text
        self.failed = bool(failed)
        self.refused = bool(refused)  # the wall seems to have refused it something
        self.cut = bool(cut)  # the value is the start of a longer text
        self.limit = limit  # the one that the tool itself ran into
        self.printed = printed
        self.media = media


def encode(verb: bytes, *numbers: float, text: bytes = b"") -> bytes:
    return verb.ljust(_VERB) + CONTROL[verb].pack(*numbers) + text


def decode(packet: bytes) -> tuple[bytes, tuple[Any, ...], bytes]:
    verb = packet[:_VERB].rstrip()
    end = _VERB + CONTROL[verb].size
    return verb, CONTROL[verb].unpack(packet[_VERB:end]), packet[end:]


def frame(data: bytes) -> bytes:
    return len(data).to_bytes(HEADER) + data


def parts(call: Call, context: Any) -> list[Any]:
    return [call.arguments, [call.id, call.run_id, dict(context), call.file_state, call.tool]]


def request(call: Call, context: Any) -> bytes:
    import pydantic_core  # several times as fast as `json`, but for the host alone

    return frame(pydantic_core.to_json(parts(call, context)))


def longest_reply(output: int) -> int:
    text = 6 * (output + MOST_PRINTED)  # "\u0001" is 6 bytes
    return text + MOST_MEDIA_BYTES * 4 // 3 + 10_000


def admit(media: Media, kept: list[Media]) -> str:
    """Add it to `kept` if there is room. Returns the text that stands for it."""
    from sandbox.text import size

    name = f"{media.mime}, {size(len(media.data))}"
    total = len(media.data) + sum(len(other.data) for other in kept)
    if len(kept) >= MOST_MEDIA or total > MOST_MEDIA_BYTES:
        limit = f"{MOST_MEDIA} pictures or files, of {size(MOST_MEDIA_BYTES)} in all"
        return f"[{name}: left out, since a call may return {limit}]"
    kept.append(media)
    return f"[{name}]"


def read_reply(data: bytes) -> ToolReply:
    import pydantic_core

    try:
        reply = ToolReply(**pydantic_core.from_json(data))
        if reply.media != ():
            from sandbox.models import Media

            forms: Any = reply.media
            reply.media = [Media.from_json(form) for form in forms[: MOST_MEDIA + 1]]
        return reply
    except (ValueError, TypeError, KeyError) as error:
        return ToolReply(TOO_DEEP if "recursion limit" in str(error) else GARBLED, failed=True)
