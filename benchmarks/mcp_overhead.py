"""What `sandbox mcp` adds to a call, and what the gate adds to a call of an MCP server.

    python benchmarks/mcp_overhead.py

The cases take turns in blocks, so that a busy moment falls on all of them.
"""

import asyncio
import os
import platform
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

from mcp import Client, StdioServerParameters, stdio_client, stdio_server, types
from mcp.server import Server

ROUNDS, BLOCK = 20, 50
ARGUMENTS = {"expression": "6*7"}
BARE = [sys.executable, str(Path(__file__).resolve()), "bare"]
POLICY = f"""
version: 1
tools: {{calculator: allow}}
servers:
  bare: {{command: {BARE}, tools: {{served: {{default: allow, use: calculator}}}}}}
"""


async def serve_bare():
    """A handler on the same SDK that checks nothing, computes nothing and logs nothing."""

    async def list_tools(context, params):
        schema = {"type": "object", "properties": {"expression": {"type": "string"}}}
        return types.ListToolsResult(tools=[types.Tool(name="calculator", input_schema=schema)])

    async def call_tool(context, params):
        return types.CallToolResult(content=[types.TextContent(text="42")])

    server = Server("bare", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


async def measure(policy):
    from sandbox import Executor

    async with AsyncExitStack() as stack:
        quiet = stack.enter_context(open(os.devnull, "w"))  # noqa: SIM115
        run = stack.enter_context(Executor(policy)).start()

        async def over_mcp(program, *words):
            command = StdioServerParameters(command=program, args=words, env=dict(os.environ))
            client = await stack.enter_async_context(Client(stdio_client(command, quiet)))

            async def call():
                return (await client.call_tool("calculator", ARGUMENTS)).content[0].text

            return call

        def in_library(tool):
            async def call():
                return run.call(tool, ARGUMENTS).content

            return call

        gate = [sys.executable, "-m", "sandbox", "mcp", "--policy", str(policy)]
        cases = {
            "bare handler": await over_mcp(*BARE),
            "library call": in_library("calculator"),
            "sandbox mcp": await over_mcp(*gate),
            "bare handler, confined and gated": in_library("served"),
        }
        times = defaultdict(list)
        for _ in range(ROUNDS + 1):
            for name, call in cases.items():
                for _ in range(BLOCK):
                    started = time.perf_counter()
                    answer = await call()
                    times[name].append(time.perf_counter() - started)
                    if answer != "42":
                        sys.exit(f"{name} answered {answer!r}")
        return {name: 1000 * statistics.median(taken[BLOCK:]) for name, taken in times.items()}


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XDG_STATE_HOME=folder, SANDBOX_STORE=os.path.join(folder, "store.db"))
        policy = Path(folder, "policy.yaml")
        policy.write_text(POLICY, encoding="utf-8")
        medians = asyncio.run(measure(policy))
    print(f"{os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}")
    for name, median in medians.items():
        print(f"{name:<34}{median:6.2f} ms")
    ratio = medians["sandbox mcp"] / (medians["bare handler"] + medians["library call"])
    print(f"sandbox mcp / (bare handler + library call) = {ratio:.2f}; the aim is at most 2")


if __name__ == "__main__":
    if sys.argv[1:] == ["bare"]:
        asyncio.run(serve_bare())
    else:
        main()
