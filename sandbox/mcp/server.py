"""Offers an executor's tools to an MCP client. One connection is one run."""

import io
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import anyio
from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from sandbox.mcp.results import MEDIA, STRUCTURED
from sandbox.models import Result, Status

if TYPE_CHECKING:
    from sandbox.executor import Executor
    from sandbox.run import Run

Wire = tuple[io.TextIOWrapper, io.TextIOWrapper]

_POLL_SECONDS = 0.1
_HOW_TO_GO_ON = (
    " Tell the user, who can answer it in the console or with `sandbox approvals approve {id}`."
    " Then make this same call again: it joins the same request, and runs once."
)


def make_server(executor: "Executor", run: "Run", wait: float) -> Server[Any]:
    """A call that needs approval waits `wait` seconds for it."""

    async def list_tools(context: ServerRequestContext[Any], _: object) -> types.ListToolsResult:
        functions = (schema["function"] for schema in executor.schemas())
        has_effects = executor.has_effects
        return types.ListToolsResult(
            tools=[
                types.Tool(
                    name=function["name"],
                    description=function["description"],
                    input_schema={"type": "object", **function["parameters"]},
                    # From the grants, never from what a server says of itself.
                    annotations=types.ToolAnnotations(
                        read_only_hint=not has_effects(function["name"])
                    ),
                )
                for function in functions
            ]
        )

    async def call_tool(
        context: ServerRequestContext[Any], sent: types.CallToolRequestParams
    ) -> types.CallToolResult:
        result = await run.acall(sent.name, sent.arguments)
        deadline = time.monotonic() + wait
        while result.status is Status.PENDING and (left := deadline - time.monotonic()) > 0:
            await anyio.sleep(min(left, _POLL_SECONDS))
            result = await run.aproceed(result.id)
        entry = executor.policy.tools.get(result.tool)
        return _answer(result, bool(entry and entry.server))

    return Server(
        "toolcall-sandbox",
        version=version("toolcall-sandbox"),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


@contextmanager
def claim_standard_streams() -> Iterator[Wire]:
    """For the rest of the process, whatever else is printed goes to standard error.

    The SDK does this too, but only once it serves: a policy's imports run before that.
    """
    sys.stdout.flush()
    with (
        open(os.dup(0), encoding="utf-8", errors="replace") as incoming,
        open(os.dup(1), "w", encoding="utf-8", newline="\n") as outgoing,
        open(os.devnull) as nothing,
        redirect_stdout(sys.stderr),
    ):
        os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        yield incoming, outgoing


def serve(server: Server[Any], wire: Wire) -> None:
    """Until the client hangs up."""

    async def converse() -> None:
        async with stdio_server(*map(anyio.wrap_file, wire)) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    anyio.run(converse)


def _answer(result: Result, is_served: bool) -> types.CallToolResult:
    text, value, media = result.content, result.value, []
    if result.status is Status.PENDING:
        text += _HOW_TO_GO_ON.format(id=result.id)
    if is_served and isinstance(value, dict) and MEDIA in value:
        media, value = value[MEDIA], value[STRUCTURED]
    answer = {"content": [{"type": "text", "text": text}, *media]}
    # Older revisions of the protocol take only an object here.
    shaped = {"structuredContent": value} if isinstance(value, dict) else {}
    failed = result.status is not Status.OK
    return types.CallToolResult.model_validate({**answer, **shaped, "isError": failed})
