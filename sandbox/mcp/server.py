"""Offers an executor's tools to an MCP client. One connection is one run."""

import io
import os
import secrets
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib.metadata import version
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from sandbox.approvals import ApprovalRequest
from sandbox.errors import ApprovalError, SandboxError
from sandbox.executor import Executor
from sandbox.mcp import elicitation
from sandbox.models import JsonObject, Media, Result, Status
from sandbox.run import Run

Wire = tuple[io.TextIOWrapper, io.TextIOWrapper]
Context = ServerRequestContext[Any]

_POLL_SECONDS = 0.1
_MOST_QUESTIONS = 100
_HOW_TO_GO_ON = (
    " Tell the user, who can answer it in the console or with `sandbox approvals approve {id}`."
    " Then make this same call again: it joins the same request, and runs once."
)


class GateServer:
    """A call that needs approval waits `wait` seconds for it."""

    def __init__(self, executor: Executor, run: Run, wait: float) -> None:
        self._executor, self._run, self._wait = executor, run, wait
        self._changes = InMemorySubscriptionBus()
        self._session: ServerSession | None = None  # of the latest listing
        self._asked: dict[str, tuple[ApprovalRequest, object]] = {}  # by `request_state`

    def serve(self, wire: Wire, note: Callable[[str], None]) -> None:
        """Until the client hangs up."""
        server = Server[Any](
            "toolcall-sandbox",
            version=version("toolcall-sandbox"),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=ListenHandler(self._changes),
        )
        options = server.create_initialization_options(NotificationOptions(tools_changed=True))

        async def converse() -> None:
            async with anyio.create_task_group() as tasks:
                if sys.platform != "win32":
                    tasks.start_soon(self._reload_on_signal, note)
                async with stdio_server(*map(anyio.wrap_file, wire)) as (incoming, outgoing):
                    await server.run(incoming, outgoing, options)
                tasks.cancel_scope.cancel()

        anyio.run(converse)

    async def _reload_on_signal(self, note: Callable[[str], None]) -> None:
        with anyio.open_signal_receiver(signal.SIGHUP) as signals:
            async for _ in signals:
                try:
                    await anyio.to_thread.run_sync(self._executor.reload)
                except SandboxError as error:
                    note(f"The old policy stays in force: {error}")
                    continue
                note("Reloaded the policy.")
                await self._changes.publish(ToolsListChanged())
                if self._session and not _is_modern(self._session):
                    await self._session.send_tool_list_changed()

    async def _list_tools(self, context: Context, _: object) -> types.ListToolsResult:
        self._session = context.session
        tools = [
            types.Tool(
                name=function["name"],
                description=function["description"],
                input_schema=function["parameters"],
                # From the grants, never from what a server says of itself.
                annotations=types.ToolAnnotations(
                    read_only_hint=not self._executor.has_effects(function["name"])
                ),
            )
            for function in (schema["function"] for schema in self._executor.schemas())
        ]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(
        self, context: Context, sent: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        session, call = context.session, (sent.name, sent.arguments)
        asked, asked_about = self._asked.pop(sent.request_state or "", (None, None))
        if asked and asked_about == call:
            await self._record(asked, (sent.input_responses or {}).get("approval"), session)
            return await self._answer_after_wait(await self._run.aproceed(asked.id))

        result = await self._run.acall(*call)
        request = await self._request_for_the_client(result)
        if not (request and (question := elicitation.question(request, session))):
            return await self._answer_after_wait(result)
        if _is_modern(session):  # the question is the answer, and the client makes the call again
            self._asked[state := secrets.token_hex()] = request, call
            if len(self._asked) > _MOST_QUESTIONS:
                del self._asked[next(iter(self._asked))]
            requests: types.InputRequests = {"approval": types.ElicitRequest(params=question)}
            return types.InputRequiredResult(input_requests=requests, request_state=state)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._elicit, context, request, question)
            answer = await self._answer_after_wait(result)
            tasks.cancel_scope.cancel()
        return answer

    async def _request_for_the_client(self, result: Result) -> ApprovalRequest | None:
        if result.status is Status.PENDING and self._executor.policy.approves_in_client:
            with suppress(ApprovalError):  # it has been answered and used meanwhile
                return await anyio.to_thread.run_sync(self._executor.approvals.get, result.id)
        return None

    async def _elicit(
        self, context: Context, request: ApprovalRequest, question: types.ElicitRequestFormParams
    ) -> None:
        with suppress(MCPError, ValueError):  # the console can still answer
            given = await context.session.elicit_form(
                question.message, question.requested_schema, context.request_id
            )
            await self._record(request, given, context.session)

    async def _record(self, shown: ApprovalRequest, given: object, session: ServerSession) -> None:
        if self._executor.policy.approves_in_client:  # which a reload may have changed
            approvals = self._executor.approvals
            await anyio.to_thread.run_sync(elicitation.record, approvals, shown, given, session)

    async def _answer_after_wait(self, result: Result) -> types.CallToolResult:
        deadline = anyio.current_time() + self._wait
        while result.status is Status.PENDING and (left := deadline - anyio.current_time()) > 0:
            await anyio.sleep(min(left, _POLL_SECONDS))
            result = await self._run.aproceed(result.id)
        return _answer(result)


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


def _is_modern(session: ServerSession) -> bool:
    return session.protocol_version in MODERN_PROTOCOL_VERSIONS


def _answer(result: Result) -> types.CallToolResult:
    text, value = result.content, result.value
    if result.status is Status.PENDING:
        text += _HOW_TO_GO_ON.format(id=result.id)
    media = (_block(each, f"sandbox:{result.id}/{n}") for n, each in enumerate(result.media, 1))
    answer = {"content": [{"type": "text", "text": text}, *media]}
    # Older revisions of the protocol take only an object here.
    shaped = {"structuredContent": value} if isinstance(value, dict) else {}
    failed = result.status is not Status.OK
    return types.CallToolResult.model_validate({**answer, **shaped, "isError": failed})


def _block(media: Media, uri: str) -> JsonObject:
    kind, data = media.mime.partition("/")[0], media.to_json()["data"]
    if kind in ("image", "audio"):
        return {"type": kind, "mimeType": media.mime, "data": data}
    return {"type": "resource", "resource": {"uri": uri, "mimeType": media.mime, "blob": data}}
