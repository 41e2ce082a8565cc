"""What differs between the Chat Completions API and the Responses API."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from sandbox.agent.deltas import StreamedMessage
from sandbox.agent.tidy import sendable, text_of, tidy_call, without_nulls
from sandbox.agent.values import ReplyStatus, Step, TokenUsage, Unusable
from sandbox.models import Json, JsonObject
from sandbox.tools.wire import GIVEN_UP, bare_reason

_ENDINGS = {
    "length": ReplyStatus.CUT_OFF,
    "max_output_tokens": ReplyStatus.CUT_OFF,
    "content_filter": ReplyStatus.REFUSED,
}
_CHAT_ONLY = frozenset(
    """audio frequency_penalty logit_bias logprobs max_completion_tokens max_tokens modalities n
    prediction presence_penalty reasoning_effort response_format seed stop verbosity
    web_search_options""".split()
)


class Exchange(ABC):
    """One request and its reply. An instance collects the reply when it is streamed."""

    name: ClassVar[str]
    method: ClassVar[str]  # of the SDK's client
    history_field: ClassVar[str]
    finished = False

    @staticmethod
    @abstractmethod
    def defaults(host: str, max_tokens: int | None, stream: bool) -> JsonObject: ...

    @abstractmethod
    def add(self, event: JsonObject) -> str:
        """Take one event of a stream, and return the text that it brings."""

    @abstractmethod
    def collected(self) -> JsonObject:
        """The body that the same reply has when it is not streamed."""

    @staticmethod
    @abstractmethod
    def read(body: JsonObject, used_ids: set[str], max_tokens: Json) -> Step: ...


class Chat(Exchange):
    name, method, history_field = "chat", "chat.completions", "messages"

    def __init__(self) -> None:
        self._message = StreamedMessage()
        self._reason: str | None = None
        self._usage: Json = None

    @staticmethod
    def defaults(host: str, max_tokens: int | None, stream: bool) -> JsonObject:
        # OpenAI's reasoning models refuse the older name, and other servers ignore the newer.
        is_openai = host.endswith((".openai.com", ".azure.com"))
        return {
            "max_completion_tokens" if is_openai else "max_tokens": max_tokens,
            "stream_options": {"include_usage": True} if stream else None,
        }

    def add(self, event: JsonObject) -> str:
        self._usage = event.get("usage") or self._usage
        choice = (event.get("choices") or [{}])[0]
        self._reason = choice.get("finish_reason") or self._reason
        self.finished = self.finished or bool(self._reason)
        delta = choice.get("delta") or {}
        self._message.add(delta)
        return text_of(delta.get("content")) + (delta.get("refusal") or "")

    def collected(self) -> JsonObject:
        choice = {"message": self._message.message(), "finish_reason": self._reason}
        return {"choices": [choice], "usage": self._usage}

    @staticmethod
    def read(body: JsonObject, used_ids: set[str], max_tokens: Json) -> Step:
        choice = (body.get("choices") or [{}])[0]
        message = without_nulls(choice.get("message") or {})
        if (reason := bare_reason(choice.get("finish_reason"))) in GIVEN_UP:
            raise Unusable(f"the server gave the reply up ({reason})")
        tokens = _tokens(body, "prompt_tokens", "completion_tokens")
        ending = _ending(reason, tokens, max_tokens)
        items = message.pop("tool_calls", [])
        if refusal := message.pop("refusal", ""):
            ending, message["content"] = ReplyStatus.REFUSED, refusal

        calls = []
        if items and ending != ReplyStatus.REFUSED:
            message["tool_calls"] = items = [_function_call(item) for item in items]
            for item in items:
                cut_off = ending == ReplyStatus.CUT_OFF and item is items[-1]
                calls.append(tidy_call(item, item["function"], "id", used_ids, cut_off=cut_off))
        message = sendable({"content": None if calls else "", **message, "role": "assistant"})
        return Step([message], calls, text_of(message["content"]), tokens, ending)


class Responses(Exchange):
    name, method, history_field = "responses", "responses", "input"

    def __init__(self) -> None:
        self._items: list[JsonObject] = []
        self._response: JsonObject = {}

    @staticmethod
    def defaults(host: str, max_tokens: int | None, stream: bool) -> JsonObject:
        # The history is ours to keep, so the provider need not keep a copy.
        return {"max_output_tokens": max_tokens, "store": False}

    def add(self, event: JsonObject) -> str:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                return text_of(event.get("delta"))
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self._response, self.finished = event["response"], True
            case "error":
                self._response, self.finished = {"error": event}, True
        return ""

    def collected(self) -> JsonObject:
        if not self._response:
            return {"error": "the stream ended before the reply did"}
        return {**self._response, "output": self._response.get("output") or self._items}

    @staticmethod
    def read(body: JsonObject, used_ids: set[str], max_tokens: Json) -> Step:
        tokens = _tokens(body, "input_tokens", "output_tokens")
        reason = (body.get("incomplete_details") or {}).get("reason", "")
        ending = _ending(reason, tokens, max_tokens)
        status = body.get("status")
        if ending == ReplyStatus.DONE and status in ("incomplete", "failed", "cancelled"):
            raise Unusable(f"the server gave the reply up ({status})")
        items = [without_nulls(item) for item in body.get("output") or ()]
        messages = [item for item in items if item.get("type") == "message"]
        parts = [part for message in messages for part in message.get("content", ())]
        refusal = "".join(part.get("refusal") or "" for part in parts)
        if refusal or ending == ReplyStatus.REFUSED:
            ending, items = ReplyStatus.REFUSED, messages

        calls = []
        for item in items:
            if item.get("type") == "function_call":
                cut_off = ending == ReplyStatus.CUT_OFF and item is items[-1]
                calls.append(tidy_call(item, item, "call_id", used_ids, cut_off=cut_off))
        text = sendable(refusal or text_of(parts))
        return Step(sendable(items), calls, text, tokens, ending)


APIS: dict[str, type[Exchange]] = {"chat": Chat, "responses": Responses}


def usual_api(host: str, options: Mapping[str, Json]) -> str:
    """OpenAI's reasoning models refuse tools in Chat Completions, which all other servers speak."""
    is_openai = f".{host}".endswith(".api.openai.com")
    return "responses" if is_openai and _CHAT_ONLY.isdisjoint(options) else "chat"


def _ending(reason: str, tokens: TokenUsage, max_tokens: Json) -> ReplyStatus:
    """llama.cpp and Ollama call a response complete that ran out of tokens, so count them too."""
    # Not `>=`: where reasoning is outside the limit, a whole reply can be longer.
    return _ENDINGS.get(
        reason, ReplyStatus.CUT_OFF if tokens.output == max_tokens else ReplyStatus.DONE
    )


def _function_call(item: JsonObject) -> JsonObject:
    """Only functions are offered, so any other kind of call is read as one."""
    extras = {k: v for k, v in without_nulls(item).items() if k not in ("index", "custom")}
    custom = item.get("custom") or {}
    function = item.get("function") or {
        "name": custom.get("name"),
        "arguments": custom.get("input"),
    }
    return {**extras, "type": "function", "function": without_nulls(function)}


def _tokens(body: JsonObject, *names: str) -> TokenUsage:
    usage = body.get("usage") or {}
    return TokenUsage(*(int(usage.get(name) or 0) for name in names))
