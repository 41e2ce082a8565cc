"""Gated tools for the OpenAI Agents SDK."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from sandbox import extras
from sandbox.executor import Executor
from sandbox.integrations.bridge import ATTACHMENT, Bridge, FrameworkCall
from sandbox.models import Json, Result
from sandbox.run import Run
from sandbox.tools.wire import CUT_OFF, PDF, data_url, readable_media

with extras.needed("openai-agents"):
    from agents import (
        AgentBase,
        FunctionTool,
        RunContextWrapper,
        Tool,
        ToolOutputFileContent,
        ToolOutputImage,
        ToolOutputText,
        Usage,
    )
    from agents.tool_context import ToolContext
    from agents.tracing import FunctionSpanData, Span, get_current_span

_UNSEEN = "Tools outside the gate, or other agents, took part. What they read is not known here."


@dataclass(frozen=True)
class _Reply:
    """The SDK gives replies no id. Each `Runner.run` counts them in a `Usage` of its own."""

    address: int
    number: int
    usage: Usage = field(compare=False)  # kept alive, or a later run could get its address


def gated_tools(executor: Executor, run: Run) -> list[Tool]:
    """The policy's tools, for `Agent(tools=...)`. They belong to one conversation: `run`."""
    bridge = Bridge(executor, run)
    takes_arguments = {t["name"] for t in bridge.tools if t["parameters"].get("properties")}
    last_seen: tuple[Usage | None, int] = None, 0
    has_missed = False

    def watch(context: RunContextWrapper[Any], agent: AgentBase[Any]) -> bool:
        """Called before each request of an agent with these tools. Any other request is missed."""
        nonlocal last_seen, has_missed
        usage = context.usage
        expected = last_seen[1] + 1 if usage is last_seen[0] else 0
        if usage.requests > expected or agent.mcp_servers or any(map(is_foreign, agent.tools)):
            has_missed = True
        last_seen = usage, usage.requests
        return True

    def is_foreign(tool: Tool) -> bool:
        return getattr(tool, "on_invoke_tool", None) is not invoke

    async def invoke(context: ToolContext[Any], arguments: str) -> object:
        if not arguments.strip() and context.tool_name in takes_arguments:
            arguments = CUT_OFF  # the SDK does not say whether the reply ended here
        from_user = _tool_calls_under_way() <= 1
        heard = [(False, _UNSEEN)] * has_missed
        heard += [text for item in context.turn_input for text in _texts(item, from_user)]
        reply = _Reply(id(context.usage), context.usage.requests, context.usage)
        sent = FrameworkCall(context.tool_name, arguments, context.tool_call_id, reply)
        return _output(await bridge.acall(sent, heard))

    return [
        FunctionTool(
            name=tool["name"],
            description=tool["description"],
            params_json_schema=tool["parameters"],
            on_invoke_tool=invoke,
            strict_json_schema=False,
            is_enabled=watch,
        )
        for tool in bridge.tools
    ]


def _output(result: Result) -> object:
    parts = [
        ToolOutputFileContent(file_data=data_url(media), filename="result.pdf")
        if media.mime == PDF
        else ToolOutputImage(image_url=data_url(media))
        for media in readable_media(result)
    ]
    return [ToolOutputText(text=result.content), *parts] if parts else result.content


def _tool_calls_under_way() -> int:
    """More than one means that this agent runs inside a tool, so a model wrote its input.

    Only the spans tell. The SDK opens them even when tracing is off, but then names no parents.
    """
    count = 0
    span: Any = get_current_span()
    while isinstance(span, Span):
        count += isinstance(span.span_data, FunctionSpanData)
        span = getattr(cast(Any, span)._prev_span_token, "old_value", None)
    return count


def _texts(item: Json, from_user: bool) -> Iterator[tuple[bool, str]]:
    if "output" in item:
        yield False, str(item["output"])
    elif item.get("role") == "user":
        content = item["content"]
        for part in [{"text": content}] if isinstance(content, str) else content:
            yield (from_user, part["text"]) if "text" in part else (False, ATTACHMENT)
