"""Writes suggestions into the text of a policy, and gives the change as a diff."""

import difflib
import io
import json
from collections.abc import Sequence

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.util import load_yaml_guess_indent

from sandbox.errors import PolicyError
from sandbox.models import Json
from sandbox.policy.judge import Judge
from sandbox.policy.loading import load_policy
from sandbox.policy.model import Policy
from sandbox.policy.simulation import Validate, run_tests
from sandbox.policy.suggestions import Suggestion


def diff(
    judge: Judge, validate: Validate, suggestions: Sequence[Suggestion]
) -> tuple[str, list[Suggestion]]:
    """Leaves out a suggestion that would change another tool, or fail a test of the policy."""
    policy = judge.policy
    before = text = policy.document.content.decode("utf-8")
    taken: list[Suggestion] = []
    failing = _failing(judge, validate)
    for suggestion in suggestions:
        edited = _edited(text, policy, suggestion)
        try:
            new = load_policy(policy.document.name, edited.encode())
            is_sound = _failing(Judge(new, judge.facts), validate) <= failing
        except PolicyError:
            continue
        places = [each.where for each in (*taken, suggestion)]
        if is_sound and _changes_only(policy, new, places):
            text = edited
            taken.append(suggestion)
    name = policy.document.name
    lines = difflib.unified_diff(before.splitlines(), text.splitlines(), name, name, lineterm="")
    return "\n".join(lines), taken


def _failing(judge: Judge, validate: Validate) -> int:
    return sum(not trial.passed for trial in run_tests(judge, validate))


def _changes_only(old: Policy, new: Policy, places: list[tuple[str | int, ...]]) -> bool:
    """An anchor can make two tools share one entry."""
    return all(
        [rule.record.condition for rule in tool.rules]
        == [rule.record.condition for rule in new.tools[name].rules]
        for name, tool in old.tools.items()
        if not any(place[: len(tool.where)] == tool.where for place in places)
    )


def _edited(text: str, policy: Policy, suggestion: Suggestion) -> str:
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 10_000
    data, indent, offset = load_yaml_guess_indent(text, yaml=yaml)
    yaml.indent(
        sequence=indent if offset is not None else 4, offset=2 if offset is None else offset
    )
    unchanged = _lines(yaml, data)
    if suggestion.where[-1] == "ask":
        _replace_condition(data, policy, suggestion)
    else:
        if suggestion.where == ("trust",) and "trust" not in data:  # or it would drop a base's
            data["trust"] = list(policy.document.data.get("trust", ()))
        _list_at(data, suggestion.where).append(suggestion.value)
    for test in suggestion.tests:
        if test not in (tests := _list_at(data, ("tests",))):
            tests.append(CommentedMap(json.loads(json.dumps(test))))
            tests[-1].fa.set_flow_style()
    return "\n".join(_as_typed(text.splitlines(), unchanged, _lines(yaml, data))) + "\n"


def _replace_condition(data: Json, policy: Policy, suggestion: Suggestion) -> None:
    """A rule of a base is not found, and the suggestion's test then fails."""
    old = policy.document.convert(suggestion.where, str)
    for rule in _list_at(data, suggestion.where[:-2]):
        if rule.get("ask") == old:
            rule["ask"] = suggestion.value


def _list_at(data: Json, where: Sequence[str | int]) -> Json:
    for key in where[:-1]:
        if not isinstance(entry := data.get(key), dict):
            data[key] = CommentedMap({"default": entry} if entry else {})
        data = data[key]
    return data.setdefault(where[-1], [])


def _lines(yaml: YAML, data: Json) -> list[str]:
    yaml.dump(data, text := io.StringIO())
    return text.getvalue().splitlines()


def _as_typed(typed: list[str], unchanged: list[str], changed: list[str]) -> list[str]:
    """The library tidies spaces. Lines that the edit did not touch keep their author's."""
    if len(typed) != len(unchanged):
        return changed
    for at, to, length in difflib.SequenceMatcher(None, unchanged, changed).get_matching_blocks():
        changed[to : to + length] = typed[at : at + length]
    return changed
