"""The agent's loop: ask the model, pass its calls through the gate, repeat."""

from collections.abc import Iterable, Mapping
from typing import Literal

from sandbox.agent.apis import APIS, usual_api
from sandbox.agent.endpoint import CHOICES, Endpoint, is_refusal
from sandbox.agent.history import History
from sandbox.agent.transport import Client
from sandbox.agent.values import Listener, Reply, ReplyStatus
from sandbox.agent.waiting import Awaiting, Blocking, Waiting, drive
from sandbox.errors import ModelError, RunError
from sandbox.executor import Executor
from sandbox.models import Json, JsonObject, Result, Status, ToolCall
from sandbox.run import Run
from sandbox.text import did_you_mean
from sandbox.tools.wire import shown_names

Context = Mapping[str, Json] | None

_LAST_STEP = "No more tools can be used. Answer now from what you have, and say what is missing."
_NO_TOOLS = "This call did not run: no tools may be used now. Answer in words."
_OURS = {"model", "messages", "input", "tools", "tool_choice", "stream", "previous_response_id"}


class Agent:
    """Talks to a model, and runs the tools that it asks for through `executor`.

    It keeps no state of its own, so one agent serves any number of conversations at once.
    `tool_choice` is "auto", "none", "required" or a tool's name. `options` go into each request.
    """

    def __init__(
        self,
        executor: Executor,
        client: Client,
        model: str,
        *,
        system: str | None = None,
        api: Literal["chat", "responses"] | None = None,
        tool_choice: str = "auto",
        max_steps: int = 20,
        temperature: float | None = None,
        max_tokens: int | None = None,
        options: Mapping[str, Json] | None = None,
        stream: bool = False,
        listener: Listener | None = None,
    ) -> None:
        options = options or {}
        _check(options)
        shown = shown_names(executor.policy.tools)
        names, tool_choice = shown.values(), shown.get(tool_choice, tool_choice)
        if api not in (None, *APIS):
            raise ValueError(f"api is 'chat' or 'responses', not {api!r}.")
        if tool_choice not in (*CHOICES, *names):
            raise ValueError(
                f"tool_choice is auto, none, required or a tool of the policy, not {tool_choice!r}."
                + did_you_mean(str(tool_choice), (*CHOICES, *names))
            )
        if max_steps < 1:
            raise ValueError("max_steps must be at least 1.")
        self._executor = executor
        self._system = system
        self._api = api or usual_api(client.base_url.host, options)
        self._tool_choice = tool_choice
        self._max_steps = max_steps
        self._listener = listener or Listener()
        # Unless `api` is given, a run stays with the one that it began in.
        self._endpoints: dict[str, Endpoint] = {}
        for name in [api] if api else list(APIS):
            defaults = APIS[name].defaults(client.base_url.host, max_tokens, stream)
            fields = {**defaults, "temperature": temperature, **options}
            self._endpoints[name] = Endpoint(
                client, APIS[name], model, fields, stream, self._listener
            )

    def run(self, prompt: str, *, context: Context = None) -> Reply:
        """Start a conversation, and go on until the model answers or a call needs approval."""
        return self.resume(self.start(prompt, context=context))

    async def arun(self, prompt: str, *, context: Context = None) -> Reply:
        run = await Awaiting().call(lambda: self.start(prompt, context=context))
        return await self.aresume(run)

    def start(self, prompt: str, *, context: Context = None) -> Run:
        """Store a new conversation without asking the model yet. `resume` takes it from there."""
        run = self._executor.start(prompt, context)
        History(run).add_user(prompt, system=self._system, api=self._api)
        return run

    def resume(
        self, run: Run | str, prompt: str | None = None, *, context: Context = None
    ) -> Reply:
        """Carry on wherever the run stopped. `prompt` is the user's next message."""
        return drive(self._carry_on(run, prompt, context, Blocking()))

    async def aresume(
        self, run: Run | str, prompt: str | None = None, *, context: Context = None
    ) -> Reply:
        return await self._carry_on(run, prompt, context, Awaiting())

    def drop_calls(self, run: Run | str) -> None:
        """Give up the calls at which the run stopped, so that it can take a new prompt."""
        history = self._open(run, None, None)
        if calls := history.open_calls:
            dropped = (history.run.drop(history.last["key"], at) for at in range(len(calls)))
            history.add_answers(_with_the_rest(history, dropped))

    def _open(self, run: Run | str, prompt: str | None, context: Context) -> History:
        history = History(self._executor.resume(run, context) if isinstance(run, str) else run)
        name = f"Run {history.run.id}"
        if history.api not in self._endpoints:
            raise RunError(f"{name} has its history in the form of the {history.api!r} API.")
        if prompt is not None:
            if history.open_calls:
                raise RunError(f"{name} has unfinished calls. First resume it without a prompt.")
            history.run.add_user_message(prompt)
            history.add_user(prompt)
        return history

    async def _carry_on(
        self, run: Run | str, prompt: str | None, context: Context, waiting: Waiting
    ) -> Reply:
        """Each pass adds what the stored history lacks, so new and resumed runs are alike."""
        history = await waiting.call(lambda: self._open(run, prompt, context))
        results: list[Result] = []
        while True:
            steps = history.steps_of_turn
            if history.open_calls:
                results += await self._answer_calls(history, waiting)
                if not history.open_calls:
                    continue
                ending = ReplyStatus.PENDING
            elif steps and steps[-1]["last"] and steps[-1]["ending"] == ReplyStatus.DONE:
                ending = ReplyStatus.STEP_LIMIT
            elif steps and (steps[-1]["last"] or steps[-1] is history.last):
                ending = ReplyStatus(steps[-1]["ending"])
            elif await waiting.call(lambda: history.run.stopped):
                ending = ReplyStatus.STOPPED
            else:
                await self._ask_model(history, waiting)
                continue
            run, text = history.run, "" if ending == ReplyStatus.STOPPED else steps[-1]["text"]
            pending = run.pending if ending == ReplyStatus.PENDING else []
            return Reply(run.id, ending, text, results, pending, history.tokens, history.messages)

    async def _ask_model(self, history: History, waiting: Waiting) -> None:
        steps, endpoint = history.steps_of_turn, self._endpoints[history.api]
        choice, schemas, closing = self._choice(steps), self._executor.schemas(), []
        if last := len(steps) >= self._max_steps:
            choice, schemas, closing = "none", [], [{"role": "user", "content": _LAST_STEP}]
        messages, text_only = history.messages, False
        while True:
            try:
                sent = [*messages, *closing]
                step = await endpoint.ask(sent, schemas, choice, history.call_ids, waiting)
                break
            except ModelError as error:
                plain = history.with_media_after(len(history.entries))
                if plain == messages or not is_refusal(error):
                    error.add_note(f"Nothing is lost: Agent.resume({history.run.id!r}) carries on.")
                    raise
                self._listener.on_retry("the endpoint refused pictures, which are now left out")
                messages, text_only = plain, True
        await waiting.call(lambda: history.add_step(step, choice, last=last, text_only=text_only))

    def _choice(self, steps: list[JsonObject]) -> str:
        """Force a call until the model has made it. Forced for ever, it could never answer."""
        choice = self._tool_choice
        called = {call["name"] for step in steps for call in step["calls"]}
        return "auto" if choice in called or (called and choice == "required") else choice

    async def _answer_calls(self, history: History, waiting: Waiting) -> list[Result]:
        self._listener.on_calls(calls := history.open_calls)
        chosen = [call for call in calls if _is_chosen(call, history.last["choice"])]
        # The step's key makes this safe to repeat, after an approval or a crash.
        results = await waiting.results(history.run, chosen, history.last["key"])
        pairs = list(zip(chosen, results, strict=True))
        if all(result.status != Status.PENDING for result in results):
            pairs = await waiting.call(lambda: _with_the_rest(history, results))
            await waiting.call(lambda: history.add_answers(pairs))
        for call, result in pairs:
            self._listener.on_result(call, result)
        return [result for _, result in pairs]


def _is_chosen(call: ToolCall, choice: str) -> bool:
    return choice != "none" and choice in ("auto", "required", call.name)


def _with_the_rest(history: History, of_chosen: Iterable[Result]) -> list[tuple[ToolCall, Result]]:
    """Pairs each open call with its result, and denies those that break `tool_choice`."""
    choice, results = history.last["choice"], iter(of_chosen)
    reason = _NO_TOOLS if choice == "none" else f"This call did not run. Call {choice} first."
    return [
        (call, next(results) if _is_chosen(call, choice) else history.run.deny(call, reason))
        for call in history.open_calls
    ]


def _check(options: Mapping[str, Json]) -> None:
    for name in ("extra_body", "extra_headers", "extra_query"):
        if not isinstance(options.get(name, {}), Mapping):
            raise ValueError(f"The option {name} must be an object of names and values.")
    if isinstance(options.get("timeout"), str | Mapping):
        raise ValueError("The option timeout must be a number of seconds.")
    if taken := _OURS & {*options, *options.get("extra_body", ())}:
        raise ValueError(f"The agent sets {min(taken)!r} itself, so it cannot be an option.")
