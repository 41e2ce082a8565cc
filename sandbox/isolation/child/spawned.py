"""The worker of `isolation: process`. It uses nothing that only Linux has."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import BinaryIO

from sandbox.isolation.child import loading, messages, reply


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    setup = loading.read_message(requests)
    request = json.loads(requests.read(int.from_bytes(requests.read(messages.HEADER))))
    loading.silence_descriptors()
    threading.Thread(target=_end_with_host, args=[requests], daemon=True).start()

    def answer(data: bytes) -> None:
        answers.write(messages.frame(data))
        answers.flush()

    try:
        entry = loading.load(setup)
    except Exception as error:
        answer(json.dumps({"failed": True, "value": reply.describe(error)[:2000]}).encode())
    else:
        answer(b"{}")
        _limit(setup["disk"])
        output, printed = setup["output"], loading.printed.take
        answer(reply.perform(lambda: entry(*request), reply.run_to_end, output, printed))
    threading.Event().wait()  # stay, so that the host can find and end this process's children


def _limit(disk: int) -> None:
    if sys.platform != "win32":
        import resource

        with suppress(ValueError):  # the system's own limit is already lower
            resource.setrlimit(resource.RLIMIT_FSIZE, (disk, disk))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _end_with_host(requests: BinaryIO) -> None:
    os.read(requests.fileno(), 1)
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
