"""`sandbox policy`: look at a policy without running a tool."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sandbox.cli.common import (
    DEFAULT_POLICY,
    FAILED,
    ContextOption,
    IsolationChoice,
    IsolationOption,
    JsonOption,
    PolicyOption,
    StoreOption,
    note,
    parse_context,
    say,
    say_json,
)
from sandbox.errors import InvalidArguments
from sandbox.text import did_you_mean, one_line

if TYPE_CHECKING:
    from sandbox.calls import JsonObject
    from sandbox.toolbox import Toolbox

app = typer.Typer(help="Check, test and explain a policy.", no_args_is_help=True)

FileArgument = Annotated[Path | None, typer.Argument(help="The same as --policy.")]


@app.command()
def check(
    file: FileArgument = None,
    policy: PolicyOption = DEFAULT_POLICY,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    isolation: IsolationOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find mistakes, and show what each tool can touch."""
    from sandbox.policy.lint import warnings

    with _toolbox(file or policy, isolation) as toolbox:
        tools = [_summary(toolbox, name) for name in toolbox.offers]
        found = warnings(toolbox.judge)
    if as_json:
        say_json({"tools": tools, "warnings": found})
    else:
        for tool in tools:
            rules = f", {_count(tool['rules'], 'rule')}" if tool["rules"] else ""
            say(f"{tool['name']}: {tool['default']} by default{rules}")
            for line in (*tool["reach"], *tool["provenance"]):
                say(f"  {one_line(line)}")
        for warning in found:
            note(f"warning: {warning}")
        counts = f"{_count(len(tools), 'tool')}, {_count(len(found), 'warning')}"
        say(f"{file or policy} is valid: {counts}.")
    if strict and found:
        raise typer.Exit(FAILED)


@app.command()
def test(
    file: FileArgument = None,
    policy: PolicyOption = DEFAULT_POLICY,
    isolation: IsolationOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the policy's own `tests`."""
    from dataclasses import asdict

    from sandbox.policy.rehearsal import run_tests

    path = file or policy
    with _toolbox(path, isolation) as toolbox:
        trials = list(run_tests(toolbox.judge, partial(_validate, toolbox)))
    failed = [trial for trial in trials if not trial.passed]
    if as_json:
        say_json([asdict(trial) | {"passed": trial.passed} for trial in trials])
    elif not trials:
        say(f"{path} has no `tests`. Add some, such as {{call: TOOL, args: {{}}, expect: deny}}.")
    else:
        for trial in failed:
            say(f"{path}:{trial.line}: {trial.name}: expected {trial.expected}, got {trial.got}")
            for why in trial.why:
                say(f"  {one_line(why)}")
        say(f"{len(trials) - len(failed)} passed, {len(failed)} failed.")
    if failed:
        raise typer.Exit(FAILED)


@app.command()
def explain(
    tool: str,
    arguments: Annotated[str, typer.Argument(help="A JSON object.")] = "{}",
    prompt: Annotated[str, typer.Option(help="The user's words.")] = "",
    untrusted: Annotated[str | None, typer.Option(help="Text that the run has read.")] = None,
    context: ContextOption = None,
    policy: PolicyOption = DEFAULT_POLICY,
    isolation: IsolationOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show how one call would be decided, and by which rules."""
    from sandbox.policy.rehearsal import Rehearsal

    with _toolbox(policy, isolation) as toolbox:
        validate = partial(_validate, toolbox)
        rehearsal = Rehearsal(toolbox.judge, validate, parse_context(context) or {})
        rehearsal.add("user", prompt)
        if untrusted is not None:
            rehearsal.add("untrusted", untrusted)
        try:
            call = rehearsal.call(tool, arguments)
        except InvalidArguments as error:
            _show({"verdict": "invalid", "why": [], "rules": [], "reason": str(error)}, as_json)
            raise typer.Exit(FAILED) from None
        decision = rehearsal.decide(call)
        if tool not in toolbox.offers and (hint := did_you_mean(tool, toolbox.offers)):
            note(hint.strip())
    rules = [
        {"line": rule.line, "verdict": str(rule.verdict), "condition": rule.condition}
        for rule in decision.rules
    ]
    verdict = {"verdict": str(decision.verdict), "why": decision.why, "reason": decision.reason}
    _show(verdict | {"rules": rules, "arguments": call.arguments}, as_json)


@app.command()
def replay(
    file: FileArgument = None,
    policy: PolicyOption = DEFAULT_POLICY,
    run: Annotated[str | None, typer.Option(help="Only this run.")] = None,
    every_run: Annotated[
        bool, typer.Option("--all", help="Also the runs of policies in other folders.")
    ] = False,
    store: StoreOption = None,
    isolation: IsolationOption = None,
    as_json: JsonOption = False,
) -> None:
    """Decide the logged calls again, and list those that this policy treats differently."""
    from dataclasses import asdict

    from sandbox.cli.policy_replay import Replay
    from sandbox.store.store import open_store

    with _toolbox(file or policy, isolation) as toolbox, open_store(store, create=False) as log:
        again = Replay(toolbox.judge, partial(_validate, toolbox), log.database.read)
        for change in again.changes(run, every_run=every_run):
            if as_json:
                say_json(asdict(change))
                continue
            say(one_line(f"{change.call}  {change.tool}: {change.was} -> {change.now}"))
            for line in (change.shown_arguments(), *change.why):
                say(f"  {one_line(line)}")
    note(f"{again.changed} of {_count(again.compared, 'decision')} would differ.")
    if again.other_runs:
        others = _count(again.other_runs, "run")
        note(f"Left out {others} started under a policy in another folder. --all takes every run.")
    if again.skipped:
        note(f"Not compared, since the log lacks their arguments: {again.skipped}.")


@app.command()
def schema() -> None:
    """Print the JSON Schema of policy files, for editors."""
    from sandbox.policy.shape import SCHEMA_FILE

    say(SCHEMA_FILE.read_text(encoding="utf-8").rstrip())


@contextmanager
def _toolbox(path: Path, isolation: IsolationChoice | None) -> Iterator["Toolbox"]:
    from sandbox.policy import load_policy
    from sandbox.toolbox import Toolbox

    with closing(Toolbox(load_policy(path), isolation=isolation, dry=True)) as toolbox:
        yield toolbox


def _validate(toolbox: "Toolbox", tool: str, arguments: object) -> "JsonObject":
    from sandbox.tools.arguments import parse

    return toolbox.offers[tool].validate(parse(arguments))


def _summary(toolbox: "Toolbox", name: str) -> "JsonObject":
    from sandbox.policy.traits import describe

    tool = toolbox.judge.policy.tools[name]
    return {
        "name": name,
        "default": str(tool.default),
        "rules": len(tool.rules),
        "reach": toolbox.offers[name].reach(),
        "provenance": describe(tool, toolbox.judge.traits[name]),
    }


def _show(explanation: "JsonObject", as_json: bool) -> None:
    if as_json:
        say_json(explanation)
        return
    say(explanation["verdict"])
    for why in explanation["why"]:
        say(f"  {one_line(why)}")
    if explanation["rules"]:
        say("Matching rules:")
    for rule in explanation["rules"]:
        say(f"  line {rule['line']}: {rule['verdict']}: {one_line(rule['condition'])}")
    if explanation["reason"]:
        say(f"The model is told: {one_line(explanation['reason'])}")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
