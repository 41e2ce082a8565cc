"""`runs_in: host`: the tool runs in the caller's process, with no wall."""

import time
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from sandbox.errors import LimitReached
from sandbox.grants import Limits
from sandbox.isolation.backend import Ending, Runner
from sandbox.isolation.child import messages, reply
from sandbox.isolation.job import CANCELLED
from sandbox.models import Call, Json, Usage
from sandbox.scope import Scope


class HostRunner(Runner):
    """Only an async tool can be stopped at its timeout: a thread cannot be killed."""

    def __init__(self, entry: Callable[..., Any], limits: Limits) -> None:
        self._entry = entry
        self._limits = limits

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        started, cpu = time.monotonic(), time.thread_time()
        # Copies, since the log and later rules rely on the originals.
        arguments, info = deepcopy(messages.parts(call, context))

        def finish(coroutine: Any) -> Any:
            try:
                return scope.wait_for(coroutine, self._limits.timeout)
            except TimeoutError:
                if time.monotonic() - started < self._limits.timeout:
                    raise  # the tool's own
                raise LimitReached("timeout") from None

        with scope.interruptible():
            data = reply.perform(lambda: self._entry(arguments, info), finish, self._limits.output)
        answer = messages.read_reply(data)
        usage = Usage(time.monotonic() - started, time.thread_time() - cpu)
        if scope.cancelled and answer.failed:
            return Ending(problem=CANCELLED, usage=usage)
        return Ending(answer, usage=usage)

    def close(self) -> None:
        pass
