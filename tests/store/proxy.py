"""Stands between a client and a database on loopback, as a network would.

python -m tests.store.proxy PORT SECONDS    # prints its own port, and ends when its input does
"""

import asyncio
import sys
import threading
from contextlib import suppress


class Proxy:
    """Delays what the client sends, and counts the times that it waited for an answer."""

    def __init__(self, port, delay=0.0):
        self.round_trips = 0
        self._target, self._delay = port, delay
        self._loop = asyncio.new_event_loop()
        start = asyncio.start_server(self._serve, "127.0.0.1", 0)
        self._server = self._loop.run_until_complete(start)
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self):
        """Once its clients have gone."""

        async def finish():
            self._server.close()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result(30)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target)
        last_speaker = [None]

        async def pass_on(reader, writer, delay):
            with suppress(OSError):
                while data := await reader.read(2**20):
                    self.round_trips += reader is from_client and last_speaker[0] is not reader
                    last_speaker[0] = reader
                    await asyncio.sleep(delay)
                    writer.write(data)
            writer.close()

        await asyncio.gather(
            pass_on(from_client, to_server, self._delay), pass_on(from_server, to_client, 0)
        )


if __name__ == "__main__":
    print(Proxy(int(sys.argv[1]), float(sys.argv[2])).port, flush=True)
    sys.stdin.read()
