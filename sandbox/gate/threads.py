"""Runs the one synchronous gate for async callers."""

import contextvars
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sandbox.scope import Scope

# Not the loop's own pool, which is small: calls that wait for approval would starve its users.
MAX_THREADS = 256
_WIND_DOWN = 2.0  # seconds for a cancelled call to end its worker and write its record

T = TypeVar("T")


class Threads:
    def __init__(self) -> None:
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process: a fork keeps no threads

    async def run(self, work: Callable[[Scope], T]) -> T:
        import asyncio

        loop = asyncio.get_running_loop()
        scope = Scope(loop)
        future = loop.run_in_executor(self._pool(), contextvars.copy_context().run, work, scope)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            scope.cancel()
            await asyncio.wait([future], timeout=_WIND_DOWN)
            raise

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.shutdown(wait=False)

    def _pool(self) -> ThreadPoolExecutor:
        pid = os.getpid()
        pool = self._pools.get(pid)
        return pool or self._pools.setdefault(pid, ThreadPoolExecutor(MAX_THREADS, "sandbox-call"))
