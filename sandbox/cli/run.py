"""`sandbox run` and `sandbox resume`."""

from typing import Annotated, Any

import typer

from sandbox.cli import model as options
from sandbox.cli.common import (
    DEFAULT_POLICY,
    ContextOption,
    IsolationOption,
    JsonOption,
    PolicyOption,
    StoreOption,
    note,
    parse_context,
)

StreamOption = Annotated[
    bool | None,
    typer.Option("--stream/--no-stream", help="Print text as it comes; the default in a terminal."),
]
WaitOption = Annotated[
    bool, typer.Option("--wait", help="Wait for approvals from another shell or the console.")
]


def run(
    prompt: Annotated[str | None, typer.Argument(help="Leave it out for a chat.")] = None,
    policy: PolicyOption = DEFAULT_POLICY,
    model: options.ModelOption = None,
    base_url: options.BaseUrlOption = None,
    api_key_env: options.KeyOption = None,
    api: options.ApiOption = None,
    system: options.SystemOption = None,
    temperature: options.TemperatureOption = None,
    max_tokens: options.MaxTokensOption = None,
    tool_choice: options.ToolChoiceOption = None,
    max_steps: options.MaxStepsOption = None,
    option: options.RequestOption = None,
    stream: StreamOption = None,
    wait: WaitOption = False,
    context: ContextOption = None,
    store: StoreOption = None,
    isolation: IsolationOption = None,
    as_json: JsonOption = False,
) -> None:
    """Let a model work on PROMPT with the policy's tools."""
    _converse(None, **locals())


def resume(
    run_id: Annotated[str, typer.Argument(metavar="RUN")],
    prompt: Annotated[str | None, typer.Argument(help="Your next message, if any.")] = None,
    policy: PolicyOption = DEFAULT_POLICY,
    model: options.ModelOption = None,
    base_url: options.BaseUrlOption = None,
    api_key_env: options.KeyOption = None,
    temperature: options.TemperatureOption = None,
    max_tokens: options.MaxTokensOption = None,
    tool_choice: options.ToolChoiceOption = None,
    max_steps: options.MaxStepsOption = None,
    option: options.RequestOption = None,
    stream: StreamOption = None,
    wait: WaitOption = False,
    context: ContextOption = None,
    store: StoreOption = None,
    isolation: IsolationOption = None,
    as_json: JsonOption = False,
) -> None:
    """Carry on a run, with the model and options that it last used."""
    _converse(**locals())


def _converse(run_id: str | None, prompt: str | None, context: str | None, **flags: Any) -> None:
    try:
        from sandbox.cli.chat import chat
        from sandbox.cli.conversation import open_conversation

        with open_conversation(run_id, prompt, context=parse_context(context), **flags) as opened:
            code = chat(opened) if opened.is_chat else opened.turn(prompt)
            raise typer.Exit(opened.close_run(code))
    except KeyboardInterrupt:  # before or after a turn, which reports its own
        note("Interrupted.")
        raise
