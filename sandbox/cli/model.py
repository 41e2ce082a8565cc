"""The options that choose a model, and the agent that they describe."""

import json
import os
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer

from sandbox.cli.common import WRONG_USAGE, note
from sandbox.errors import ModelError

if TYPE_CHECKING:
    from sandbox.agent import Agent
    from sandbox.executor import Executor

Settings = dict[str, Any]

OPENAI = "https://api.openai.com/v1"


class ApiChoice(StrEnum):
    CHAT = "chat"
    RESPONSES = "responses"


ModelOption = Annotated[str | None, typer.Option(help="The model's name. Else OPENAI_MODEL.")]
BaseUrlOption = Annotated[
    str | None, typer.Option(help="Any OpenAI-compatible endpoint. Else OPENAI_BASE_URL.")
]
KeyOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The variable that holds the key. Else OPENAI_API_KEY."),
]
ApiOption = Annotated[
    ApiChoice | None, typer.Option(help="Else responses for OpenAI itself, and chat for others.")
]
SystemOption = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="A file with the system prompt.")
]
TemperatureOption = Annotated[float | None, typer.Option(min=0, help="Else the model's own.")]
MaxTokensOption = Annotated[int | None, typer.Option(min=1, help="For each reply.")]
ToolChoiceOption = Annotated[
    str | None, typer.Option(help="auto (the default), none, required or a tool's name.")
]
MaxStepsOption = Annotated[
    int | None, typer.Option(min=1, help="Replies with tool calls for each prompt; 20 by default.")
]
RequestOption = Annotated[
    list[str] | None,
    typer.Option(
        "--option", metavar="NAME=VALUE", help="A field of each request, such as top_p=0.9."
    ),
]


def read_system(path: Path | None) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig") if path else None
    except UnicodeDecodeError:
        raise typer.BadParameter(f"{path} is not UTF-8 text.", param_hint="--system") from None


def parse_options(pairs: list[str] | None) -> dict[str, Any]:
    options = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not name or not equals:
            raise typer.BadParameter(f"{pair!r} is not NAME=VALUE.", param_hint="--option")
        try:
            options[name] = json.loads(text, parse_constant=str)
        except ValueError:
            options[name] = text
    return options


def settle(given: Settings, stored: Settings, environment: Mapping[str, str]) -> Settings:
    """Flags win over what the run last used, and that wins over the environment."""
    url: str = given.get("base_url") or ""
    if url and _origin(url) != _origin(stored.get("base_url", url)):
        stored = {k: v for k, v in stored.items() if k != "api_key_env"}  # the old endpoint's
    settings = {
        "model": environment.get("OPENAI_MODEL"),
        "base_url": environment.get("OPENAI_BASE_URL"),
        **stored,
        **{name: value for name, value in given.items() if value is not None},
        "options": {**stored.get("options", {}), **given["options"]},
    }
    if not settings["model"]:
        raise wrong_usage("No model is named. Give --model, or set OPENAI_MODEL.")
    settings["base_url"] = settings["base_url"] or OPENAI
    is_others = not (given.get("api_key_env") or "OPENAI_").startswith("OPENAI_")
    if is_others and not url and settings["base_url"] == OPENAI:
        raise wrong_usage("--api-key-env needs --base-url, or that key would be sent to OpenAI.")
    if not settings["base_url"].startswith(("http://", "https://")):
        raise wrong_usage("The base URL must start with http:// or https://.")
    return settings


def make_agent(
    executor: Executor, settings: Settings, environment: Mapping[str, str], **more: Any
) -> Agent:
    from httpx2 import InvalidURL
    from openai import OpenAI

    from sandbox.agent import Agent

    for_agent = {k: v for k, v in settings.items() if k not in ("base_url", "api_key_env")}
    try:
        client = OpenAI(
            base_url=settings["base_url"],
            api_key=_find_key(settings, environment),
            organization=environment.get("OPENAI_ORG_ID"),
            project=environment.get("OPENAI_PROJECT_ID"),
        )
        return Agent(executor, client, **for_agent, **more)
    except (ValueError, InvalidURL) as error:
        raise wrong_usage(str(error)) from None


def _find_key(settings: Settings, environment: Mapping[str, str]) -> str:
    name, url = settings.get("api_key_env"), settings["base_url"]
    if key := environment.get(name or "OPENAI_API_KEY", "").strip():
        if not key.isascii() or not key.isprintable():
            raise ModelError("The API key has a character that no key has. Copy it again.")
        if not name and not _is_local(url) and _origin(url) != _origin(_home_of_key(environment)):
            raise wrong_usage(
                f"OPENAI_API_KEY was not set together with {urlsplit(url).hostname}, so it is not "
                "sent there. Name that endpoint's key with --api-key-env, even if it is this one. "
                "A variable in the shell wins over one in .env."
            )
        return key
    if not name and _is_local(url):
        return "unused"
    if name and not (name.isidentifier() and name.isupper()):  # it may be the key itself
        raise ModelError("No API key: --api-key-env takes the name of a variable that is set.")
    raise ModelError(
        f"No API key: set {name or 'OPENAI_API_KEY'} in the environment, "
        "or in the .env beside the policy."
    )


def _home_of_key(environment: Mapping[str, str]) -> str:
    """Where OPENAI_API_KEY belongs. A project's `.env` cannot redirect the key of the shell."""
    source = os.environ if "OPENAI_API_KEY" in os.environ else environment
    return source.get("OPENAI_BASE_URL") or OPENAI


def _origin(url: str) -> tuple[str, str]:
    try:
        return urlsplit(url)[:2]
    except ValueError as error:
        raise wrong_usage(f"The base URL cannot be read: {error}.") from None


def _is_local(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def wrong_usage(message: str) -> typer.Exit:
    note(f"error: {message}")
    return typer.Exit(WRONG_USAGE)
