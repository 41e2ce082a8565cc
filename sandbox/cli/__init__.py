"""The `sandbox` command. Each module imports its heavy parts only when its command runs."""

import io
import sys
from typing import Annotated

import typer

from sandbox.cli import (
    approvals,
    audit,
    call,
    changes,
    demo,
    doctor,
    init,
    mcp,
    policy,
    run,
    serve,
    servers,
    stop,
    store,
)
from sandbox.cli.common import FAILED, WRONG_USAGE, note, say
from sandbox.errors import PolicyError, SandboxError, ToolError

app = typer.Typer(
    help="Validate, approve, confine and audit the tool calls of LLM agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    init.init,
    run.run,
    call.call,
    run.resume,
    stop.stop,
    doctor.doctor,
    serve.serve,
    mcp.mcp,
):
    app.command()(command)
app.add_typer(approvals.app, name="approvals")
app.add_typer(audit.app, name="audit")
app.add_typer(changes.app, name="changes")
app.add_typer(policy.app, name="policy")
app.add_typer(servers.app, name="servers")
app.add_typer(store.app, name="store")
app.add_typer(serve.tokens_app, name="tokens")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(version("toolcall-sandbox"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="sandbox")
    except SandboxError as error:
        note(f"error: {error}")
        sys.exit(WRONG_USAGE if isinstance(error, PolicyError | ToolError) else FAILED)
