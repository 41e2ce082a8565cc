"""The worker of `isolation: process`. It uses nothing that only Linux has."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import BinaryIO

from sandbox.isolation.child import loading, reply


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    setup, request = loading.read_message(requests)
    loading.silence_descriptors()
    threading.Thread(target=_end_with_host, args=[requests], daemon=True).start()
    try:
        entry = loading.load(setup)
    except Exception as error:
        members = f'"failed":true,"value":{json.dumps(reply.describe(error)[:2000])}'
    else:
        answers.write(reply.frame('"loaded":true', ""))
        answers.flush()
        _limit(setup["disk"])
        members = reply.perform(
            lambda: entry(*json.loads(request)), reply.run_to_end, setup["output"]
        )
    answers.write(reply.frame(members, loading.printed.take()))
    answers.flush()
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
