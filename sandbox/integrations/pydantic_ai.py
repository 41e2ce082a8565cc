"""Gated tools for Pydantic AI."""

from collections.abc import Iterator
from typing import Any

from sandbox import extras
from sandbox.executor import Executor
from sandbox.integrations.bridge import ATTACHMENT, Bridge, FrameworkCall
from sandbox.run import Run
from sandbox.tools.wire import CUT_OFF, is_cut_short, readable_media

with extras.needed("pydantic-ai"):
    from pydantic_ai import AbstractToolset, RunContext, ToolDefinition, ToolsetTool
    from pydantic_ai._run_context import get_current_run_context
    from pydantic_ai.messages import (
        BaseToolReturnPart,
        BinaryContent,
        ModelResponse,
        RetryPromptPart,
        TextContent,
        ToolReturnPart,
        UserPromptPart,
    )

_AS_SENT = "_sandbox_as_sent"


def gated_toolset(executor: Executor, run: Run) -> AbstractToolset[Any]:
    """The policy's tools, for `toolsets=[...]`. They belong to one conversation: `run`."""
    return _GatedToolset(Bridge(executor, run))


class _Unparsed:
    """Stands in for Pydantic's validator, so that the gate reads what the model wrote."""

    def validate_json(self, input: Any, **options: Any) -> dict[str, Any]:
        return {_AS_SENT: input}

    validate_python = validate_json


class _GatedToolset(AbstractToolset[Any]):
    def __init__(self, bridge: Bridge, is_nested: bool = False) -> None:
        self._bridge = bridge
        self._is_nested = is_nested

    @property
    def id(self) -> str:
        return "sandbox"

    async def for_run(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        outer = get_current_run_context()  # the run that starts here is not current yet
        return _GatedToolset(self._bridge, is_nested=outer is not None)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            tool["name"]: ToolsetTool(
                toolset=self,
                tool_def=ToolDefinition(
                    name=tool["name"],
                    description=tool["description"],
                    parameters_json_schema=tool["parameters"],
                    strict=False,
                    sequential=self._bridge.keeps_order(tool["name"]),
                ),
                max_retries=ctx.max_retries,
                args_validator=_Unparsed(),
            )
            for tool in self._bridge.tools
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> object:
        arguments = tool_args.get(_AS_SENT, tool_args)
        for reply in [m for m in ctx.messages if isinstance(m, ModelResponse)][-1:]:
            last_ids = [call.tool_call_id for call in reply.tool_calls[-1:]]
            if _is_cut_off(reply) and ctx.tool_call_id in last_ids:
                arguments = CUT_OFF
        sent = FrameworkCall(name, arguments, ctx.tool_call_id, reply=(ctx.run_id, ctx.run_step))
        result = await self._bridge.acall(sent, _heard(ctx, self._is_nested))
        files = [BinaryContent(each.data, media_type=each.mime) for each in readable_media(result)]
        return [result.content, *files] if files else result.content


def _is_cut_off(reply: ModelResponse) -> bool:
    as_sent = (reply.provider_details or {}).get("finish_reason")
    return is_cut_short(reply.finish_reason) or is_cut_short(as_sent)


def _heard(ctx: RunContext[Any], is_nested: bool) -> Iterator[tuple[bool, str]]:
    for message in ctx.messages:
        # A tool can add a prompt beside its result, and a model writes that of a nested agent.
        beside_result = any(isinstance(part, ToolReturnPart) for part in message.parts)
        is_users = not beside_result and not is_nested
        for part in message.parts:
            if isinstance(part, BaseToolReturnPart):
                yield False, part.model_response_str() or ATTACHMENT * bool(part.files)
            elif isinstance(part, RetryPromptPart) and part.tool_name:  # a tool's own complaint
                yield False, str(part.content)
            elif isinstance(part, UserPromptPart):
                for item in [part.content] if isinstance(part.content, str) else part.content:
                    text = item.content if isinstance(item, TextContent) else item
                    yield (is_users, text) if isinstance(text, str) else (False, ATTACHMENT)
