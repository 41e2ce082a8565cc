"""Gated tools for the OpenAI Agents SDK."""

from collections.abc import Iterator
from typing import Any

from agents import Agent, FunctionTool, RunContextWrapper, Tool
from agents.tool_context import ToolContext

from sandbox.calls import Json
from sandbox.executor import Executor
from sandbox.integrations.bridge import ATTACHMENT, Bridge, Request
from sandbox.run import Run

_UNSEEN = "The agent also has tools outside the gate, whose results are not known here."


def gated_tools(executor: Executor, run: Run) -> list[Tool]:
    """The policy's tools, for `Agent(tools=...)`. They belong to one conversation: `run`."""
    bridge = Bridge(executor, run)
    nested: list[Json] = []  # the inputs that a model wrote for an agent used as a tool

    def notice_nesting(context: RunContextWrapper[Any], agent: object) -> bool:
        # The only callback that sees the run's own context, which then is that of a tool call.
        if isinstance(context, ToolContext) and context.turn_input not in nested:
            nested.append(context.turn_input)
        return True

    def heard(context: ToolContext[Any]) -> Iterator[tuple[bool, str]]:
        agent = context.agent
        if isinstance(agent, Agent) and (agent.mcp_servers or any(map(is_foreign, agent.tools))):
            yield False, _UNSEEN
        from_user = context.turn_input not in nested
        for item in context.turn_input:
            yield from _texts(item, from_user)

    def is_foreign(tool: Tool) -> bool:
        return getattr(tool, "on_invoke_tool", None) is not invoke

    async def invoke(context: ToolContext[Any], arguments: str) -> str:
        reply = id(context.usage), context.usage.requests
        request = Request(context.tool_name, arguments, context.tool_call_id, reply)
        return (await bridge.acall(request, heard(context))).content

    return [
        FunctionTool(
            name=tool["name"],
            description=tool["description"],
            params_json_schema=tool["parameters"],
            on_invoke_tool=invoke,
            strict_json_schema=False,
            is_enabled=notice_nesting,
        )
        for tool in bridge.tools
    ]


def _texts(item: Json, from_user: bool) -> Iterator[tuple[bool, str]]:
    if "output" in item:
        yield False, str(item["output"])
    elif item.get("role") == "user":
        content = item["content"]
        for part in [{"text": content}] if isinstance(content, str) else content:
            yield (from_user, part["text"]) if "text" in part else (False, ATTACHMENT)
