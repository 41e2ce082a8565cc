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
    from sandbox.models import JsonObject
    from sandbox.registry import Registry

app = typer.Typer(help="Check, test and explain a policy.", no_args_is_help=True)

FileArgument = Annotated[Path | None, typer.Argument(help="The same as --policy.")]
EveryRunOption = Annotated[
    bool, typer.Option("--all", help="Also the runs of policies in other folders.")
]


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

    with _registry(file or policy, isolation) as registry:
        tools = [_summary(registry, name) for name in registry.offers]
        found = warnings(registry.judge)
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

    from sandbox.policy.simulation import run_tests

    path = file or policy
    with _registry(path, isolation) as registry:
        trials = list(run_tests(registry.judge, partial(_validate, registry)))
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
    from sandbox.policy.simulation import Simulation

    with _registry(policy, isolation) as registry:
        validate = partial(_validate, registry)
        simulation = Simulation(registry.judge, validate, parse_context(context) or {})
        simulation.add("user", prompt)
        if untrusted is not None:
            simulation.add("untrusted", untrusted)
        try:
            call = simulation.call(tool, arguments)
        except InvalidArguments as error:
            _show({"verdict": "invalid", "why": [], "rules": [], "reason": str(error)}, as_json)
            raise typer.Exit(FAILED) from None
        decision = simulation.decide(call)
        if tool not in registry.offers and (hint := did_you_mean(tool, registry.offers)):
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
    every_run: EveryRunOption = False,
    store: StoreOption = None,
    isolation: IsolationOption = None,
    as_json: JsonOption = False,
) -> None:
    """Decide the logged calls again, and list those that this policy treats differently."""
    from dataclasses import asdict

    from sandbox.cli.policy_replay import Replay
    from sandbox.store.store import open_store

    with _registry(file or policy, isolation) as registry, open_store(store, create=False) as log:
        again = Replay(registry.judge, partial(_validate, registry), log.database.read)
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
def suggest(
    file: FileArgument = None,
    policy: PolicyOption = DEFAULT_POLICY,
    least: Annotated[int, typer.Option(min=1, help="How many approvals make a habit.")] = 3,
    every_run: EveryRunOption = False,
    store: StoreOption = None,
    isolation: IsolationOption = None,
) -> None:
    """Print a diff that spares the prompts which people always approved. It changes no file."""
    from sandbox.cli.policy_suggest import read_log
    from sandbox.policy.editing import diff
    from sandbox.store.store import open_store

    with _registry(file or policy, isolation) as registry, open_store(store, create=False) as log:
        validate = partial(_validate, registry)
        history = read_log(registry.judge, validate, log.database.read, every_run)
        suggestions = history.suggestions(least)
        changes, suggestions = diff(registry.judge, validate, suggestions)
    for suggestion in suggestions:
        note(one_line(f"{suggestion.summary}: spares {_count(suggestion.spared, 'prompt')}."))
    if changes:
        say(changes.rstrip("\n"))
    else:
        note(f"Nothing to suggest from {_count(len(history.answered), 'answered prompt')}.")
    for line in history.unused():
        note(one_line(line))


@app.command()
def schema() -> None:
    """Print the JSON Schema of policy files, for editors."""
    from sandbox.policy.shape import SCHEMA_FILE

    say(SCHEMA_FILE.read_text(encoding="utf-8").rstrip())


@contextmanager
def _registry(path: Path, isolation: IsolationChoice | None) -> Iterator[Registry]:
    from sandbox.policy import load_policy
    from sandbox.registry import Registry

    with closing(Registry(load_policy(path), isolation=isolation, dry=True)) as registry:
        yield registry


def _validate(registry: Registry, tool: str, arguments: object) -> JsonObject:
    from sandbox.tools.arguments import parse

    return registry.offers[tool].validate(parse(arguments))


def _summary(registry: Registry, name: str) -> JsonObject:
    from sandbox.policy.traits import describe

    tool = registry.judge.policy.tools[name]
    return {
        "name": name,
        "default": str(tool.default),
        "rules": len(tool.rules),
        "reach": registry.offers[name].reach(),
        "provenance": describe(tool, registry.judge.traits[name]),
    }


def _show(explanation: JsonObject, as_json: bool) -> None:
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
