"""Runs the one synchronous gate for async callers."""

import contextvars
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sandbox.scope import Scope

# Not the loop's own pool, which is small: calls that wait for approval would starve its users.
MAX_THREADS = 256
MAX_BATCHES = 10_000  # under way or queued
_WIND_DOWN = 2.0  # seconds for a cancelled call to end its worker and write its record

T = TypeVar("T")


class Threads:
    def __init__(self) -> None:
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process: a fork keeps no threads
        self._under_way: set[Scope] = set()

    def is_full(self) -> bool:
        return len(self._under_way) >= MAX_BATCHES

    async def run(self, work: Callable[[Scope], T]) -> T:
        import asyncio

        loop = asyncio.get_running_loop()
        scope = Scope(loop)
        future = loop.run_in_executor(self._pool(), contextvars.copy_context().run, work, scope)
        self._under_way.add(scope)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            scope.cancel()
            await asyncio.wait([future], timeout=_WIND_DOWN)
            raise
        finally:
            self._under_way.discard(scope)

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.shutdown(wait=False)

    def _pool(self) -> ThreadPoolExecutor:
        pid = os.getpid()
        pool = self._pools.get(pid)
        return pool or self._pools.setdefault(pid, ThreadPoolExecutor(MAX_THREADS, "sandbox-call"))
