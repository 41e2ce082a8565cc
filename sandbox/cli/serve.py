"""`sandbox serve` and `sandbox tokens`."""

import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sandbox import extras
from sandbox.cli.common import (
    DEFAULT_POLICY,
    IsolationOption,
    JsonOption,
    PolicyOption,
    StoreOption,
    note,
    parse_context,
    say,
    say_json,
)
from sandbox.cli.records import brief, local_time, opened, table
from sandbox.errors import SandboxError

if TYPE_CHECKING:
    from sandbox.executor import Executor
    from sandbox.store import Store
    from sandbox.store.tokens import Token

tokens_app = typer.Typer(
    help="Make, list and revoke the tokens of `sandbox serve`.", no_args_is_help=True
)


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8700,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="A host name by which clients reach this server.")
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM file.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's private key.")] = None,
    max_requests: Annotated[
        int, typer.Option(min=2, max=1024, help="Callers' requests at a time. More get 503.")
    ] = 256,
    console_only: Annotated[
        bool, typer.Option("--console-only", help="Load no policy: only approve and read the log.")
    ] = False,
    policy: PolicyOption = DEFAULT_POLICY,
    store: StoreOption = None,
    isolation: IsolationOption = None,
) -> None:
    """Serve the HTTP API and the web console."""
    if not all(map(find_spec, ("fastapi", "jinja2", "uvicorn"))):
        raise SandboxError(extras.advice("`sandbox serve`", "server"))
    import ipaddress
    import signal
    import threading
    from concurrent.futures import ThreadPoolExecutor

    from sandbox.executor import Executor
    from sandbox.web.app import create_app
    from sandbox.web.listening import HttpServer, bind

    if tls_key and not tls_cert:
        raise typer.BadParameter("needs --tls-cert", param_hint="--tls-key")
    with ExitStack() as stack:
        listener = stack.enter_context(bind(host, port))
        executor = None
        if not console_only:
            executor = stack.enter_context(Executor(policy, store=store, isolation=isolation))
        shared = executor.store if executor else stack.enter_context(opened(store))
        shared.prepare_to_write()
        stopping = threading.Event()
        hosts = [host, *(allow_host or ())]
        app = create_app(
            shared,
            executor,
            location=store,
            hosts=hosts,
            most_calls=max_requests,
            stopping=stopping,
        )
        server = HttpServer(app, stopping, tls_cert, tls_key)
        address, port = listener.getsockname()[:2]
        if not tls_cert and not ipaddress.ip_address(address).is_loopback:
            note("warning: tokens will cross the network unencrypted. Use --tls-cert, or a proxy.")
        _first_tokens(shared)
        shown = f"[{address}]" if ":" in address else address
        threading.Thread(target=_index, args=[store], daemon=True).start()
        reloads = stack.enter_context(ThreadPoolExecutor(1))
        signal.signal(signal.SIGHUP, lambda *_: reloads.submit(_reload, executor))
        note(f"Serving on {'https' if tls_cert else 'http'}://{shown}:{port}")
        server.run_on(listener)


@tokens_app.command()
def create(
    name: Annotated[str, typer.Argument(help="The log names an approver by it.")],
    role: Annotated[
        Literal["caller", "approver", "relay", "monitor"],
        typer.Option(
            help="A caller makes calls, an approver answers requests, a relay passes on"
            " approvers' answers, and a monitor reads /metrics."
        ),
    ],
    context: Annotated[
        str | None,
        typer.Option(help='Limit it to runs with this context, such as \'{"tenant": "acme"}\'.'),
    ] = None,
    group: Annotated[
        list[str] | None, typer.Option(help="A group that this approver is in. Repeatable.")
    ] = None,
    relays_for: Annotated[
        list[str] | None,
        typer.Option("--for", help="An approver for whom this relay may answer. Repeatable."),
    ] = None,
    store: StoreOption = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    from sandbox.store import open_store
    from sandbox.store.tokens import Role, Tokens

    limit = parse_context(context)
    if context is not None and not limit:  # such as an unset shell variable
        raise typer.BadParameter("is empty, and would limit nothing", param_hint="--context")
    with open_store(store) as shared:
        say(Tokens(shared).create(name, Role(role), limit, group or (), relays_for or ()))


@tokens_app.command("list")
def list_tokens(store: StoreOption = None, as_json: JsonOption = False) -> None:
    """The tokens in force."""
    from sandbox.store.tokens import Tokens

    with opened(store) as shared:
        found = Tokens(shared).in_force()
    if as_json:
        say_json([token.as_json() for token in found])
    elif found:
        rows = [(t.id, t.name, _role(t), local_time(t.created), brief(t.context)) for t in found]
        table(("TOKEN", "NAME", "ROLE", "CREATED", "CONTEXT"), rows)
    else:
        note("There is no token.")


@tokens_app.command()
def revoke(
    name: Annotated[str, typer.Argument(help="A token's id, or a name for all of its tokens.")],
    store: StoreOption = None,
) -> None:
    """End a token, on every replica, within a second."""
    from sandbox.store.tokens import Tokens

    with opened(store) as shared:
        for token in Tokens(shared).revoke(name):
            say(f"Revoked {token.id}: {token.name}, {token.role}")


def _index(location: str | None) -> None:
    """So that the first search of a large store does not wait for its index."""
    from sandbox.audit import AuditLog

    try:
        with opened(location) as store:
            AuditLog(store).index()
    except SandboxError as error:
        note(f"warning: the log could not be indexed. {error}")


def _reload(executor: Executor | None) -> None:
    if executor is None:
        return
    try:
        executor.reload()
        note(f"Reloaded {executor.policy.path}.")
    except SandboxError as error:
        note(f"The old policy stays in force. {error}")


def _role(token: Token) -> str:
    if token.relays_for:
        return f"relay for {', '.join(token.relays_for)}"
    return f"{token.role} in {', '.join(token.groups)}" if token.groups else token.role


def _first_tokens(store: Store) -> None:
    from sandbox.store.tokens import Role, Tokens

    tokens = Tokens(store)
    if tokens.in_force():
        return
    if not sys.stderr.isatty():  # a tool may be able to read the file that this goes to
        note("There is no token yet: sandbox tokens create NAME --role caller|approver")
        return
    note("Two tokens to start with. Keep them: they cannot be shown again.")
    note(f"  To sign in to the console:  {tokens.create('owner', Role.APPROVER)}")
    note(f"  For your agent:             {tokens.create('agent', Role.CALLER)}")
    note("Make one for each person with `sandbox tokens create NAME --role approver`.")
