"""A worker: confines itself further, waits for one call, answers it, and is killed."""

from __future__ import annotations

import _socket
import json
import os
import resource

from sandbox.isolation.inside import kernel, loading, reply

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from sandbox.isolation.inside.inheritance import Inheritance

_REHEARSAL = b'[{"a": 1, "b": "text"}, ["call", "run", {}]]'

own_channel = -1


class Prepared:
    """All that a worker needs, worked out once in the template."""

    def __init__(self, entry: Any, setup: dict[str, Any], inheritance: Inheritance) -> None:
        self.entry = entry
        self.inheritance = inheritance
        self.workdir: str | None = setup["workdir"]
        self.filter: bytes = setup["worker_filter"]
        self.output: int = setup["output"]
        self.resource_limits = setup["resource_limits"]


def live(
    prepared: Prepared, control: _socket.socket, channel: int, ruleset: int, order: bytes
) -> NoReturn:
    global own_channel
    own_channel = channel
    try:
        try:
            memory, scratch = order.split(b" ", 1)
            _confine(prepared, ruleset, int(memory), os.fsdecode(scratch))
            # Touch the pages that a call needs, so that they are copied before it arrives.
            _answer(_REHEARSAL, _understudy, prepared.output)
        except BaseException as error:
            control.send(b"failed " + reply.describe(error).encode(errors="replace"))
            raise
        control.send(b"ready %d %b" % (os.getpid(), scratch))
        control.close()
        os.set_inheritable(channel, False)
        pid = os.getpid()
        with open(channel, "rb", closefd=False) as requests:
            request = requests.read(int.from_bytes(requests.read(8)))
        answer = memoryview(_answer(request, prepared.entry, prepared.output))
        if os.getpid() == pid:  # not a child that the tool forked and let return
            while answer:
                answer = answer[os.write(channel, answer) :]
            os.read(channel, 1)  # stay, so that the host can read what this process used
    finally:
        os._exit(1)


def limit(kind: int, most: int) -> None:
    hard = resource.getrlimit(kind)[1]
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.setrlimit(kind, (most, most))


def _confine(prepared: Prepared, ruleset: int, memory: int, scratch: str) -> None:
    os.setpgid(0, 0)  # the group is the call: the filter below keeps every descendant in it
    kernel.adopt_orphans()
    kernel.enter_landlock(ruleset)
    prepared.inheritance.renew()
    loading.move_in(scratch, prepared.workdir)
    limit(resource.RLIMIT_DATA, memory)
    for kind, most in prepared.resource_limits:
        limit(kind, most)
    kernel.enter_seccomp(prepared.filter)


def _answer(request: bytes, entry: Any, output: int) -> bytes:
    arguments, info = json.loads(request)
    members = reply.perform(lambda: entry(arguments, info), reply.run_to_end, output)
    return reply.frame(members, loading.printed.text)


def _understudy(arguments: dict[str, Any], info: object) -> object:
    return dict(**arguments)
