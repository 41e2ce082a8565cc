"""A call over HTTP, against a bare FastAPI handler plus the same call in the library.

python benchmarks/http_overhead.py [CALLS]

The three take turns within one run. Both servers are uvicorn, each in its own process.
"""

import http.client
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

from fastapi import FastAPI, Request, Response

from sandbox import Executor
from sandbox.store.tokens import Role, Tokens
from sandbox.web.listening import HttpServer, bind

POLICY = "version: 1\nbudget: {calls: 1000000}\ntools: {calculator: allow}"
CALL = {"id": "c", "function": {"name": "calculator", "arguments": '{"expression": "6 * 7"}'}}
TURN = 50  # calls of one kind in a row


def serve_bare():
    app = FastAPI()

    @app.post("/")
    async def handle(request: Request):
        await request.body()
        return Response(b'{"messages": [{"content": "42"}]}', media_type="application/json")

    with bind("127.0.0.1", 0) as listener:
        print(f"Serving on :{listener.getsockname()[1]}", file=sys.stderr, flush=True)
        HttpServer(app, threading.Event()).run_on(listener)


def connect(stack, token, *arguments):
    """Starts a server, and gives a function that posts to it over one connection."""
    command = [sys.executable, *arguments]
    server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(server.terminate)
    port = int(next(line for line in server.stderr if "Serving on" in line).split(":")[-1])
    connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port)))
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def post(path, body, key=""):
        connection.request("POST", path, json.dumps(body), {**headers, "Idempotency-Key": key})
        return json.load(connection.getresponse())

    return post


def main(calls):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        policy, store = folder / "policy.yaml", folder / "store.db"
        policy.write_text(POLICY)
        executor = stack.enter_context(Executor(policy, store=store))
        token = Tokens(executor.store).create("benchmark", Role.CALLER)
        options = ["--port=0", "--policy", policy, "--store", store]
        served = connect(stack, token, "-m", "sandbox", "serve", *options)
        bare = connect(stack, token, __file__, "bare")
        run, body = executor.start(), {"tool_calls": [CALL]}
        path = f"/v1/runs/{served('/v1/runs', {})['id']}/tool-calls"
        ways = {
            "bare handler": lambda key: bare("/", body, key)["messages"],
            "library call": lambda key: run.execute([CALL]),
            "HTTP call": lambda key: served(path, body, key)["messages"],
        }
        times = {name: [] for name in ways}
        for first in range(0, calls + TURN, TURN):
            for name, way in ways.items():
                for number in range(first, first + TURN):
                    start = time.perf_counter()
                    [message] = way(str(number))
                    times[name].append(time.perf_counter() - start)
                    assert message["content"] == "42", message
    medians = {name: statistics.median(taken[TURN:]) * 1000 for name, taken in times.items()}
    for name, median in medians.items():
        print(f"{name:<14}{median:6.2f} ms")
    ratio = medians["HTTP call"] / (medians["bare handler"] + medians["library call"])
    print(f"HTTP call / (bare handler + library call): {ratio:.2f}x")


if __name__ == "__main__":
    if sys.argv[1:] == ["bare"]:
        serve_bare()
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 2000)
