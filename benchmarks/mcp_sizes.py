"""How the gate's cost for an MCP server grows with its answers and with its list of tools.

    python benchmarks/mcp_sizes.py

Each case is timed through the SDK's client alone, and then confined, gated and logged.
"""

import asyncio
import base64
import os
import random
import statistics
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

from mcp import Client, StdioServerParameters, stdio_client, stdio_server, types
from mcp.server import Server

TOOLS = 300
COMMAND = [sys.executable, str(Path(__file__).resolve()), "serve"]
POLICY = f"""
version: 1
servers:
  sized: {{command: {COMMAND}, limits: {{output: 10MB}}, tools: {{"*": allow}}}}
"""
CASES = [("text", 100), ("text", 100_000), ("text", 2_000_000)]
CASES += [("picture", 50_000), ("picture", 5_000_000)]


@cache
def block(kind, size):
    if kind == "text":
        return types.TextContent(text="Some plain words. \n" * (size // 19))
    data = base64.b64encode(random.Random(size).randbytes(size)).decode()
    return types.ImageContent(data=data, mime_type="image/png")


async def serve():
    async def list_tools(context, params):
        fields = {"kind": {"type": "string"}, "size": {"type": "integer"}}
        schema = {"type": "object", "properties": fields}
        tools = [types.Tool(name=f"tool_{n}", input_schema=schema) for n in range(TOOLS)]
        return types.ListToolsResult(tools=tools)

    async def call_tool(context, params):
        return types.CallToolResult(content=[block(**params.arguments)])

    server = Server("sized", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


async def median_ms(work, rounds):
    taken = []
    for _ in range(rounds):
        started = time.perf_counter()
        await work()
        taken.append(time.perf_counter() - started)
    return 1000 * statistics.median(taken)


async def measure(policy):
    from sandbox import Executor

    small = {"kind": "text", "size": 100}

    def bare_client():
        return Client(stdio_client(StdioServerParameters(command=COMMAND[0], args=COMMAND[1:])))

    async def gated_call(run, arguments):
        result = run.call("tool_0", arguments)
        if result.status != "ok" or result.limit:
            sys.exit(result.content[-300:])

    async def bare_start():
        async with bare_client() as client:
            await client.call_tool("tool_0", small)

    async def gated_start():
        with Executor(policy) as executor:
            await gated_call(executor.start(), small)

    async def show(name, bare, gated, rounds):
        bare, gated = await median_ms(bare, rounds), await median_ms(gated, rounds)
        print(f"{name:<40}{bare:9.1f}{gated:9.1f}{gated / bare:7.1f}x", flush=True)

    print(f"{'ms':<40}{'bare':>9}{'gated':>9}")
    await show(f"first start, which pins {TOOLS} tools", bare_start, gated_start, 1)
    await show("a later start and one call", bare_start, gated_start, 3)
    async with bare_client() as client:
        with Executor(policy) as executor:
            for kind, size in CASES:
                arguments = {"kind": kind, "size": size}
                bare = partial(client.call_tool, "tool_0", arguments)
                gated = partial(gated_call, executor.start(), arguments)
                await show(f"{kind} of {size:,} bytes", bare, gated, 9)


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XDG_STATE_HOME=folder, SANDBOX_STORE=os.path.join(folder, "store.db"))
        policy = Path(folder, "policy.yaml")
        policy.write_text(POLICY, encoding="utf-8")
        asyncio.run(measure(policy))


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        asyncio.run(serve())
    else:
        main()
