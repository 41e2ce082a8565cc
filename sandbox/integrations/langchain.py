"""Gated tools for LangChain's agents and LangGraph's `ToolNode`."""

from collections.abc import Iterator
from typing import Any

from sandbox import extras
from sandbox.executor import Executor
from sandbox.integrations.bridge import ATTACHMENT, Bridge, FrameworkCall
from sandbox.models import JsonObject, Result, Status
from sandbox.run import Run
from sandbox.tools.wire import CUT_OFF, PDF, is_cut_short, readable_media

with extras.needed("langchain"):
    from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool, StructuredTool
    from langgraph.prebuilt import ToolRuntime
    from langgraph.types import interrupt

# An argument that `ToolNode` fills in, and takes away from a model that tries to.
_RUNTIME = "_sandbox_runtime"
_HOSTED = "The model used a tool that its provider runs, such as web search."
_NOT_SHOWN = "\n[The pictures and files are not shown, since this model's API may refuse them.]"
_ENDINGS = ("finish_reason", "stop_reason", "status")


def gated_tools(executor: Executor, run: Run) -> list[BaseTool]:
    """The policy's tools, for `create_agent` or `ToolNode`. They belong to one conversation."""
    bridge = Bridge(executor, run)
    return [_tool(bridge, definition) for definition in bridge.tools]


class _GatedTool(StructuredTool):
    """Calls its function with just the model's arguments, even those named `config` or `self`."""

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        arguments = dict(tool_input)
        is_in_graph = isinstance(arguments.get(_RUNTIME), ToolRuntime)
        return (arguments, tool_call_id, arguments.pop(_RUNTIME) if is_in_graph else None), {}

    def _filter_injected_args(self, tool_input: JsonObject) -> JsonObject:
        return {name: value for name, value in tool_input.items() if name != _RUNTIME}


def _tool(bridge: Bridge, definition: JsonObject) -> BaseTool:
    name = definition["name"]

    def call(arguments: JsonObject, call_id: str | None, _sandbox_runtime: ToolRuntime) -> Any:
        sent = _placed(bridge, name, arguments, call_id, _sandbox_runtime)
        return _answer(sent, bridge.call(sent, _heard(_sandbox_runtime)), _sandbox_runtime)

    async def acall(arguments: JsonObject, call_id: str | None, runtime: ToolRuntime) -> Any:
        sent = _placed(bridge, name, arguments, call_id, runtime)
        return _answer(sent, await bridge.acall(sent, _heard(runtime)), runtime)

    return _GatedTool(
        name=name,
        description=definition["description"],
        args_schema=definition["parameters"],
        func=call,
        coroutine=acall,
    )


def _messages(runtime: ToolRuntime | None) -> list[BaseMessage]:
    """Nothing, for a tool that is invoked outside a graph."""
    state: Any = runtime.state if runtime else []
    if isinstance(state, list):
        return state
    return list(
        state.get("messages", ()) if isinstance(state, dict) else getattr(state, "messages", ())
    )


def _placed(
    bridge: Bridge, name: str, arguments: object, call_id: str | None, runtime: ToolRuntime | None
) -> FrameworkCall:
    messages = _messages(runtime)
    at = max(
        (i for i, message in enumerate(messages) if isinstance(message, AIMessage)), default=-1
    )
    calls = getattr(messages[at], "tool_calls", []) if messages else []
    places = [i for i, call in enumerate(calls) if (call["id"], call["name"]) == (call_id, name)]
    if not places:
        return FrameworkCall(name, arguments, call_id, reply=object())

    # Ids may repeat, and middleware may have changed the arguments.
    position = next((i for i in places if calls[i]["args"] == arguments), places[-1])
    reply = messages[at]
    if position == len(calls) - 1 and _is_cut_off(reply.response_metadata):
        arguments = CUT_OFF
    answered = {m.tool_call_id for m in messages[at:] if isinstance(m, ToolMessage)}
    keys = [reply.id and f"{reply.id}/{at}/{n}/{call['id']}" for n, call in enumerate(calls)]
    earlier = {
        place: call["name"]
        for place, call in enumerate(calls[:position])
        if call["name"] in bridge.names
        and call["id"] not in answered
        and not bridge.has_ended(keys[place])
    }
    # A graph makes a new writer each time it is resumed, and the calls then start in order anew.
    attempt = reply.id or id(reply), at, runtime and runtime.stream_writer
    return FrameworkCall(
        name, arguments, call_id, attempt, position, earlier, keys[position] or None
    )


def _is_cut_off(metadata: JsonObject) -> bool:
    """LangChain completes the JSON of a streamed call, so only the reply's ending tells."""
    finish, stop, status = map(metadata.get, _ENDINGS)
    if metadata.get("model_provider") == "openai" and not metadata.keys() & _ENDINGS:
        return True  # the stream stopped with no ending at all
    return is_cut_short(finish or stop) or status == "incomplete"


def _heard(runtime: ToolRuntime | None) -> Iterator[tuple[bool, str]]:
    for message in _messages(runtime):
        if isinstance(message, HumanMessage | ToolMessage):
            is_users = isinstance(message, HumanMessage) and not _model_wrote(message, runtime)
            for block in message.content_blocks:
                yield (is_users, block["text"]) if block["type"] == "text" else (False, ATTACHMENT)
        elif isinstance(message, AIMessage) and not isinstance(message.content, str):
            blocks = message.content_blocks
            yield from ((False, _HOSTED) for b in blocks if b["type"] == "server_tool_result")


def _model_wrote(message: HumanMessage, runtime: ToolRuntime | None) -> bool:
    """Summaries, a nested agent's task and a named agent's report all pose as the user's words."""
    config: RunnableConfig = runtime.config if runtime else {}
    metadata = config.get("metadata", {})
    own = metadata.get("langgraph_checkpoint_ns", "")
    # A nested agent with a thread of its own starts a new namespace, but inherits this entry.
    is_nested = "|" in own or (metadata.get("checkpoint_ns") or own) != own
    return is_nested or bool(message.name) or "lc_source" in message.additional_kwargs


def _answer(sent: FrameworkCall, result: Result, runtime: ToolRuntime | None) -> ToolMessage | str:
    if result.status is Status.PENDING and sent.key and runtime and _has_checkpointer(runtime):
        # The gate has just been asked, so no value that the graph was resumed with is an answer.
        while True:
            interrupt({"id": result.id, "tool": result.tool, "tool_call_id": sent.call_id})
    if sent.call_id is None:
        return result.content
    return ToolMessage(
        _content(result, runtime),
        tool_call_id=sent.call_id,
        name=result.tool,
        status="success" if result.status == Status.OK else "error",
        artifact={"id": result.id, "status": result.status.value},
    )


def _has_checkpointer(runtime: ToolRuntime) -> bool:
    return bool(runtime.config.get("configurable", {}).get("__pregel_checkpointer"))


def _content(result: Result, runtime: ToolRuntime | None) -> str | list[str | JsonObject]:
    """LangChain would pass a tool's picture on to Chat Completions, which refuses the request."""
    if not (media := readable_media(result)):
        return result.content
    replies = (m for m in reversed(_messages(runtime)) if isinstance(m, AIMessage))
    about = next((reply.response_metadata for reply in replies), {})
    provider = str(about.get("model_provider"))
    if about.get("object") != "response" and not provider.startswith(("anthropic", "google")):
        return result.content + _NOT_SHOWN
    blocks: list[str | JsonObject] = [{"type": "text", "text": result.content}]
    for each in media:
        kind = {"type": "file", "filename": "result.pdf"} if each.mime == PDF else {"type": "image"}
        blocks.append({**kind, "mime_type": each.mime, "base64": each.to_json()["data"]})
    return blocks
