"""Asks a model for one step. Every failure ends in another try or in a `ModelError`."""

import itertools
import re
from dataclasses import dataclass, replace

import openai

from sandbox.agent.apis import Exchange
from sandbox.agent.tidy import without_nulls
from sandbox.agent.transport import Client, fetch, reading
from sandbox.agent.values import Listener, ReplyStatus, Step, TokenUsage, Unusable
from sandbox.agent.waiting import Waiting
from sandbox.errors import ModelError
from sandbox.models import Json, JsonObject
from sandbox.text import one_line
from sandbox.tools.wire import schemas_for

FIRST_PAUSE = 0.25  # seconds; it doubles with each try
CHOICES = ("auto", "none", "required")

_FOR_THE_SDK = ("extra_headers", "extra_query", "timeout")
_TOKEN_LIMITS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_OVERFULL = re.compile(
    r"context[ _](length|size|window)|prompt is too long|exceeds the maximum number of tokens", re.I
)
_REFUSALS = (400, 404, 413, 415, 422, 500)
_ADVICE = {
    401: "Check the API key.",
    404: "Check the model's name, the base URL (it often ends in /v1) and which API it serves.",
    429: "Wait and resume, or check your quota.",
}


@dataclass(frozen=True)
class Endpoint:
    client: Client
    api: type[Exchange]
    model: str
    options: JsonObject
    stream: bool
    listener: Listener

    async def ask(
        self,
        history: list[JsonObject],
        schemas: list[JsonObject],
        choice: str,
        used_ids: set[str],
        waiting: Waiting,
    ) -> Step:
        """No tool has seen a reply that is tried again, so a retry runs nothing twice."""
        forced = choice not in ("auto", "none")
        spent = TokenUsage()
        reminder: list[JsonObject] = []
        for tries in itertools.count(1):
            try:
                request = self._request([*history, *reminder], schemas, choice)
                step = await self._ask_once(request, set(used_ids), waiting)
                spent += step.tokens
                if (
                    step.calls
                    or step.ending == ReplyStatus.REFUSED
                    or (step.text.strip() and not forced)
                ):
                    break
                if step.ending == ReplyStatus.CUT_OFF:
                    raise ModelError("The model reached its token limit before it answered.")
                if not forced:
                    raise Unusable("the reply was empty")
                wanted = "a tool" if choice == "required" else f"the tool {choice}"
                reminder = [{"role": "user", "content": f"Call {wanted} first."}]
                raise Unusable(f"the model did not call {wanted}, as tool_choice demands")
            except Unusable as problem:
                if tries > self.client.max_retries:
                    message = f"No usable answer from {self._address} in {tries} tries: {problem}."
                    raise ModelError(message) from problem
                self.listener.on_retry(str(problem))
                await waiting.sleep(min(FIRST_PAUSE * 2 ** (tries - 1), 8))
        return replace(step, tokens=spent)

    async def _ask_once(self, request: JsonObject, used_ids: set[str], waiting: Waiting) -> Step:
        try:
            body, streamed = await fetch(
                self.client, self.api(), request, self.listener.on_text, waiting
            )
        except openai.APIError as error:
            raise ModelError(self._explain(error)) from error
        with reading():
            if error_body := body.get("error"):
                detail = self._detail(error_body)
                if _OVERFULL.search(str(error_body)):
                    raise ModelError(_overfull(detail))
                raise Unusable(f"the server reported: {detail}")
            max_tokens = next(filter(None, map(request["extra_body"].get, _TOKEN_LIMITS)), None)
            step = self.api.read(body, used_ids, max_tokens)
        if step.text and not streamed:
            self.listener.on_text(step.text)
        return step

    def _request(self, history: list[JsonObject], schemas: list[JsonObject], choice: str) -> Json:
        # `extra_body` goes out untouched: options that the SDK has never heard of work too, and
        # it does not walk the whole history at each step.
        body = dict(self.options)
        for_the_sdk = {name: body.pop(name) for name in _FOR_THE_SDK if name in body}
        body |= body.pop("extra_body", {})  # Gemini has a field of this name, inside the SDK's
        if schemas:
            named = {"function": {"name": choice}} if self.api.name == "chat" else {"name": choice}
            body["tools"] = schemas_for(self.api.name, schemas)
            body["tool_choice"] = choice if choice in CHOICES else {"type": "function", **named}
        else:
            body["parallel_tool_calls"] = None  # refused in a request without tools
        if choice == "auto":
            body["tool_choice"] = None  # the default, and not every server knows the field
        return {
            "model": self.model,
            self.api.history_field: [],
            "stream": self.stream,
            "extra_body": {**without_nulls(body), self.api.history_field: history},
            **for_the_sdk,
        }

    def _explain(self, error: openai.APIError) -> str:
        """The SDK has already tried again, where that could help."""
        if isinstance(error, openai.APITimeoutError):
            return f"{self._address} did not answer in time."
        if not isinstance(error, openai.APIStatusError):
            cause = self._detail(str(error.__cause__ or "") or error.message)
            return f"Cannot reach {self._address}: {cause}. Check the base URL and the server."
        detail = self._detail(error.body or error.response.reason_phrase)
        if error.status_code != 429 and _OVERFULL.search(str(error.body)):
            return _overfull(detail)
        advice = _ADVICE.get(error.status_code, "")
        return f"{self._address} answered {error.status_code}: {detail}. {advice}".rstrip()

    def _detail(self, body: Json) -> str:
        if isinstance(body, list) and body:  # Gemini wraps its errors in a list
            return self._detail(body[0])
        if isinstance(body, dict) and (inner := body.get("message") or body.get("error")):
            return self._detail(inner)
        text = str(body)
        if len(self.client.api_key or "") >= 8:  # some servers quote the key that they refuse
            text = text.replace(self.client.api_key, "[API key]")
        return one_line(" ".join(text.split())[:300]).rstrip(".")

    @property
    def _address(self) -> str:
        return str(self.client.base_url.copy_with(userinfo=b"", query=None)).rstrip("/")


def is_refusal(error: ModelError) -> bool:
    """Whether the request's content may be at fault. llama.cpp says so with a 500."""
    cause = error.__cause__
    return isinstance(cause, openai.APIStatusError) and cause.status_code in _REFUSALS


def _overfull(detail: str) -> str:
    return (
        f"The conversation no longer fits the model's context ({detail}). Start a new one, "
        "resume with a larger model, or lower the policy's output limit."
    )
