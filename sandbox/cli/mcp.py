"""`sandbox mcp`, which offers a policy's tools to an MCP client."""

import signal
from typing import Annotated

import typer

from sandbox.cli.common import (
    DEFAULT_POLICY,
    ContextOption,
    IsolationOption,
    PolicyOption,
    StoreOption,
    note,
    parse_context,
)
from sandbox.errors import SandboxError

WAIT = 45.0  # seconds; the TypeScript SDK's clients give up on a call after 60


def mcp(
    policy: PolicyOption = DEFAULT_POLICY,
    store: StoreOption = None,
    context: ContextOption = None,
    isolation: IsolationOption = None,
    wait: Annotated[
        float, typer.Option(min=0, max=86_400, help="Seconds that a call waits for its approval.")
    ] = WAIT,
    untrusted: Annotated[
        bool,
        typer.Option(
            "--untrusted/--trusted", help="Whether the client reads outside text by other means."
        ),
    ] = True,
) -> None:
    """Offer the policy's tools to an MCP client, over standard input and output."""
    from sandbox.mcp.setup import missing_sdk

    if advice := missing_sdk():
        raise SandboxError(advice)
    from sandbox.mcp.budgets import ServingExecutor
    from sandbox.mcp.server import GateServer, claim_standard_streams

    known = parse_context(context)
    # Python's own handler would wait for the client's next line. Workers end with this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with (
        claim_standard_streams() as wire,
        ServingExecutor(policy, store=store, isolation=isolation) as executor,
    ):
        run = executor.start(context=known)
        if untrusted:
            run.add_untrusted("[whatever the MCP client reads by other means]")
        note(f"Offering {len(executor.schemas())} tools over MCP, as run {run.id}.")
        GateServer(executor, run, wait).serve(wire, note)
        run.close()
