"""The allowances that a person could give for a call, from the widest to the narrowest."""

import os
import shlex
from collections.abc import Iterator

from sandbox.gate.states import Judged
from sandbox.grants import Grants
from sandbox.models import JsonObject
from sandbox.policy import ToolPolicy
from sandbox.policy.judge import READ_UNTRUSTED
from sandbox.policy.provenance.values import leaves, split

_ONE_BY_ONE = ("apply_changes", "request_access")  # each needs its own diff or host seen
_MOST_WORDS = 3  # of a command's prefix
_LONGEST = 300  # characters of a scope's key


def is_allowable(state: Judged, tool: ToolPolicy) -> bool:
    if state.over_budget or state.offer.builtin in _ONE_BY_ONE:
        return False
    matched = (rule for rule in tool.rules if rule.record in state.decision.rules)
    return not any(rule.always or rule.approvers for rule in matched)


def scopes(state: Judged, tool: ToolPolicy) -> dict[str, JsonObject]:
    """By key. Each says which `calls` it covers, and the reasons `why` that they may ask for."""
    if not is_allowable(state, tool):
        return {}
    grounds, grants = list(state.decision.grounds), state.offer.grants_in(state.run.id)
    arguments = {n: v for n, v in state.call.arguments.items() if not tool.is_sensitive(n)}
    found = {}
    narrower = [*_destination(state.call.arguments, tool)]
    if not state.decision.always_ask:
        found[""] = {"calls": "with any arguments", "why": grounds}
        # These say nothing of where a call sends its data.
        narrower += (
            [] if tool.destinations else [*_commands(arguments), *_folders(arguments, grants)]
        )
    # The output of the very command that is allowed would otherwise end the allowance.
    with_untrusted = list(dict.fromkeys([*grounds, READ_UNTRUSTED]))
    for key, calls in narrower:
        if len(key) <= _LONGEST:
            found[key] = {"calls": f"{calls}, whatever its other arguments", "why": with_untrusted}
    return found


def _commands(arguments: JsonObject) -> Iterator[tuple[str, str]]:
    argv = arguments.get("argv")
    if isinstance(argv, list) and all(isinstance(word, str) for word in argv):
        for length in range(1, min(len(argv), _MOST_WORDS) + 1):
            prefix = shlex.join(argv[:length])
            yield f"command:{prefix}", f"whose command starts with `{prefix}`"


def _folders(arguments: JsonObject, grants: Grants) -> Iterator[tuple[str, str]]:
    if not isinstance(path := arguments.get("path"), str) or ".." in path or "\0" in path:
        return
    full = os.path.normpath(os.path.join(grants.workdir, path))
    # Through a link, the folder that a path names is not the one that it leads to.
    if path.startswith("~") or os.path.realpath(full) != full or not grants.files.can_read(full):
        return
    parts = os.path.relpath(os.path.dirname(full), grants.workdir).split(os.sep)
    for length in range(1, len(parts) + 1) if parts[0] not in (".", "..") else ():
        folder = "/".join(parts[:length]) + "/"
        yield f"folder:{folder}", f"whose path lies in {shlex.quote(folder)}"


def _destination(arguments: JsonObject, tool: ToolPolicy) -> Iterator[tuple[str, str]]:
    """A link is a destination too, so a call that holds one is approved on its own."""
    if not tool.destinations:
        return
    from sandbox.policy.provenance.links import links  # slow to import

    words = []
    for name in sorted(arguments):
        named, rest = split({name: arguments[name]}, tool.destinations)
        if any(any(links(text)) for text in leaves(rest, with_keys=True)):
            return
        for part in named:
            values = [part] if isinstance(part, bool) else list(leaves(part, with_keys=True))
            if values and tool.is_sensitive(name):
                return
            words += [f"{name}={value}" for value in values if value is not False]
    if words:
        joined = shlex.join(words)
        yield f"destination:{joined}", f"that goes to {joined} alone and holds no link"
