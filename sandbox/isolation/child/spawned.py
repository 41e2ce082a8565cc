"""The worker of `isolation: process`. It uses nothing that only Linux has."""

import json
import os
import queue
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import BinaryIO

from sandbox.isolation.child import loading, messages, reply


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    setup = loading.read_message(requests)
    loading.silence_descriptors()
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests, calls], daemon=True).start()

    def answer(data: bytes) -> None:
        answers.write(messages.frame(data))
        answers.flush()

    try:
        entry = loading.load(setup)
    except Exception as error:
        answer(json.dumps({"failed": True, "value": reply.describe(error)[:2000]}).encode())
        threading.Event().wait()  # stay, so that the host can find and end this process's children
    answer(b"{}")
    _limit(setup["disk"])
    while True:  # the host kills it after one call, unless it is a session
        call = partial(entry, *json.loads(calls.get()))
        answer(reply.perform(call, reply.run_to_end, setup["output"], loading.printed.take))


def _limit(disk: int) -> None:
    if sys.platform != "win32":
        import resource

        with suppress(ValueError):  # the system's own limit is already lower
            resource.setrlimit(resource.RLIMIT_FSIZE, (disk, disk))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _listen(requests: BinaryIO, calls: queue.SimpleQueue[bytes]) -> None:
    """Passes the calls on, and ends this process and its children once the host has gone."""
    while header := requests.read(messages.HEADER):
        calls.put(requests.read(int.from_bytes(header)))
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
