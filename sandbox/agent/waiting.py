"""The two ways to wait. The loop is one coroutine, and runs with either."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, cast

from sandbox.forks import PerProcess
from sandbox.models import Result, ToolCall
from sandbox.run import Run


class Blocking:
    """Never suspends, so `Agent.run` needs no event loop and also works inside one."""

    async def call[T](self, function: Callable[[], T]) -> T:
        return function()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def results(self, run: Run, calls: list[ToolCall], key: str) -> list[Result]:
        return run.results(calls, key=key)

    async def finish[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a step of an async client."""
        future = asyncio.run_coroutine_threadsafe(coroutine, _lasting_loop.get())
        try:
            return future.result()
        finally:
            future.cancel()


class Awaiting:
    async def call[T](self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def results(self, run: Run, calls: list[ToolCall], key: str) -> list[Result]:
        return await run.aresults(calls, key=key)

    async def finish[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return await coroutine


Waiting = Blocking | Awaiting


def drive[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through `Blocking`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise RuntimeError("a blocking run tried to suspend")


@PerProcess
def _lasting_loop() -> asyncio.AbstractEventLoop:
    """An async client's connections belong to one loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sandbox-agent", daemon=True).start()
    return loop
