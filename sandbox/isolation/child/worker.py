"""A worker: confines itself further, and then answers what the host sends until it is killed."""

import _socket
import json
import os

from sandbox.isolation.child import kernel, loading, messages, reply

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from sandbox.isolation.child.inheritance import Inheritance

_WARM_UP_CALL = messages.frame(b'[{}, ["call", "run", {"a": 1, "b": "text"}, null, "tool"]]')
_CHUNK = 4096

_decode = json.JSONDecoder().decode
own_channel = -1


class Prepared:
    """All that a worker needs, worked out once in the template."""

    def __init__(self, entry: Any, setup: dict[str, Any], inheritance: Inheritance) -> None:
        self.entry = entry
        self.dummy = entry.dummy()
        self.inheritance = inheritance
        self.homes: list[str] = setup["homes"]
        self.workdir: str | None = setup["workdir"]
        self.filter = kernel.Filter(setup["worker_filter"])
        self.output: int = setup["output"]
        for _ in range(10):  # until the interpreter has specialised this code, once for all forks
            self.warm_up()

    def warm_up(self) -> None:
        """Touch the pages that a call needs, so that they are copied before it arrives."""
        incoming, outgoing = os.pipe()
        os.write(outgoing, _WARM_UP_CALL)
        _serve(incoming, outgoing, self.dummy, self.output)
        os.close(incoming)
        os.close(outgoing)


def live(
    prepared: Prepared, control: _socket.socket, channel: int, ruleset: int, scratch: bytes
) -> NoReturn:
    global own_channel
    own_channel = channel
    try:
        try:
            _confine(prepared, ruleset, scratch.decode(errors="surrogateescape"))
            prepared.warm_up()
        except BaseException as error:
            why = reply.describe(error).encode(errors="replace")
            control.send(messages.encode(b"failed", text=why))
            raise
        control.send(messages.encode(b"ready", os.getpid(), text=scratch))
        control.close()
        os.set_inheritable(channel, False)
        while True:  # the host kills it after one call, unless it is a session
            _serve(channel, channel, prepared.entry, prepared.output)
    finally:
        os._exit(1)


def _confine(prepared: Prepared, ruleset: int, scratch: str) -> None:
    """The host adds the resource limits: every page that is touched here has to be copied."""
    os.setpgid(0, 0)  # the group is the call: the filter below keeps every descendant in it
    kernel.adopt_orphans()
    kernel.enter_landlock(ruleset)
    prepared.inheritance.renew()
    loading.move_in(scratch, prepared.homes, prepared.workdir)
    kernel.enter_seccomp(prepared.filter)


def _receive(channel: int) -> bytes:
    parts = [os.read(channel, _CHUNK)]
    missing = messages.HEADER + int.from_bytes(parts[0][: messages.HEADER]) - len(parts[0])
    while missing > 0 and parts[-1]:
        parts.append(os.read(channel, missing))
        missing -= len(parts[-1])
    return b"".join(parts)[messages.HEADER :]


def _serve(incoming: int, outgoing: int, entry: Any, output: int) -> None:
    pid = os.getpid()
    arguments, info = _decode(_receive(incoming).decode())
    data = reply.perform(
        lambda: entry(arguments, info), reply.run_to_end, output, loading.printed.take
    )
    if os.getpid() != pid:  # a child that the tool forked and let return
        os._exit(1)
    answer = memoryview(messages.frame(data))
    while answer:
        answer = answer[os.write(outgoing, answer) :]
