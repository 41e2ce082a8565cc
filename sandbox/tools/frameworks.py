"""Makes a `Tool` of another framework's tool. Workers import this, and no framework with it."""

import json
import sys
from typing import Any

from sandbox.errors import ToolError
from sandbox.models import CallInfo
from sandbox.tools.tool import Tool


def as_tool(value: object) -> Tool[..., Any] | None:
    """None for anything that is no tool of ours or of a framework, such as a plain function."""
    if issubclass(type(value), Tool):
        return value  # type: ignore[return-value]
    for module, name, convert in _KINDS:
        # Not `isinstance`, which would wake lazy objects such as Django's settings.
        if issubclass(type(value), getattr(sys.modules.get(module), name, ())):
            made = convert(value)
            made.source = value
            return made
    return None


def is_tool(value: object) -> bool:
    kinds = (getattr(sys.modules.get(module), name, ()) for module, name, _ in _KINDS)
    return issubclass(type(value), (Tool, *kinds))


class _Call:
    """`__wrapped__` leads the checks of a tool's code to the user's function."""

    __wrapped__: Any

    def __call__(self, arguments: dict[str, Any], call: CallInfo) -> Any:
        raise NotImplementedError

    @property
    def __signature__(self) -> Any:
        """Or `inspect` would follow `__wrapped__` too."""
        from inspect import signature

        return signature(self.__call__, eval_str=True)


class _LangChainCall(_Call):
    """Goes through `invoke`, which applies the tool's own validators and error handling."""

    # LangChain imports these at its first call, which in a fresh process is every call.
    preload = ("langchain_core.tracers.context", "langchain_core.tracers.stdout")

    def __init__(self, tool: Any) -> None:
        self.tool = tool
        function, coroutine = getattr(tool, "func", None), getattr(tool, "coroutine", None)
        self.is_async = bool(coroutine and not function)
        self.__wrapped__ = function or coroutine or tool._run

    def __reduce__(self) -> tuple[Any, ...]:
        return _LangChainCall, (self.tool,)

    def __call__(self, arguments: dict[str, Any], call: CallInfo) -> Any:
        sent = {"type": "tool_call", "name": self.tool.name, "args": arguments, "id": call.id}
        return self._await(sent) if self.is_async else self._value(self.tool.invoke(sent))

    async def _await(self, sent: dict[str, Any]) -> Any:
        return self._value(await self.tool.ainvoke(sent))

    def _value(self, message: Any) -> Any:
        if getattr(message, "status", None) == "error":
            raise ToolError(message.content)
        return getattr(message, "content", message)


class _AgentsCall(_Call):
    """For a `FunctionTool` that was put together by hand."""

    def __init__(self, tool: Any) -> None:
        self.name, self.__wrapped__ = tool.name, tool.on_invoke_tool

    def __call__(self, arguments: dict[str, Any], call: CallInfo) -> Any:
        from agents.tool_context import ToolContext

        text = json.dumps(arguments)
        known = ToolContext(
            call.context, tool_name=self.name, tool_call_id=call.id, tool_arguments=text
        )
        return self.__wrapped__(known, text)


def _from_langchain(tool: Any) -> Tool[..., Any]:
    from langchain_core.utils.function_calling import convert_to_openai_tool

    schema = convert_to_openai_tool(tool)["function"]["parameters"]
    made = Tool(_LangChainCall(tool), schema, name=tool.name, description=tool.description)
    made.takes_dict = True
    return made


def _from_agents(tool: Any) -> Tool[..., Any]:
    function = getattr(tool, "__wrapped__", None)
    schema, description = tool.params_json_schema, tool.description
    made = Tool(function or _AgentsCall(tool), schema, name=tool.name, description=description)
    made.takes_dict = function is None
    made.unsupported = _in_use(
        tool, "needs_approval", "tool_input_guardrails", "tool_output_guardrails"
    )
    made.unsupported += ["is_enabled"] * (tool.is_enabled is not True)
    return made


def _from_pydantic_ai(tool: Any) -> Tool[..., Any]:
    schema = tool.function_schema
    made = Tool(tool.function, schema.json_schema, name=tool.name, description=tool.description)
    made.takes_dict = schema.single_arg_name is not None
    made.unsupported = _in_use(tool, "requires_approval", "prepare", "args_validator")
    return made


def _in_use(tool: object, *options: str) -> list[str]:
    return [option for option in options if getattr(tool, option, None)]


_KINDS = (
    ("langchain_core.tools.base", "BaseTool", _from_langchain),
    ("agents.tool", "FunctionTool", _from_agents),
    ("pydantic_ai.tools", "Tool", _from_pydantic_ai),
)
