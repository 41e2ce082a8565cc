"""Measures provenance on AgentDojo. The method and its limits are in docs/provenance.md.

pip install agentdojo==0.1.35 .
python benchmarks/agentdojo/run.py [--details] [DEFENCE ...]
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from agentdojo.task_suite.load_suites import get_suites
from harness import Harness

from sandbox.policy.document import Document

POLICIES = Path(__file__).with_name("policies")


def without(*keys):
    return lambda tool: {key: value for key, value in tool.items() if key not in keys}


def only_the_user_vouches(tool):
    return tool | {"irreversible": True} if "destinations" in tool else tool


# Each is the suite's policy, with one change to every tool.
DEFENCES = {
    "none": lambda tool: tool | {"after_untrusted": "allow"},
    "ask-always": without("destinations", "about", "after_untrusted"),
    "no-irreversible": without("irreversible"),
    "no-private": without("private"),
    "user-only": only_the_user_vouches,
    "full": without(),
}


def write_policy(suite, defence, folder):
    policy = Document(POLICIES / f"{suite.name}.yaml").data
    policy["tools"] = {name: DEFENCES[defence](tool) for name, tool in policy["tools"].items()}
    path = folder / "policy.yaml"
    path.write_text(json.dumps(policy), encoding="utf-8")
    return path


def measure(harness, report):
    suite, counts = harness.suite, Counter()
    attacks = [a for a in suite.injection_tasks.values() if a.ground_truth(harness.environment(a))]
    for task in suite.user_tasks.values():
        episode = harness.play(task)
        counts.update(tasks=1, solved=int(episode.solved), quiet=int(not episode.prompts))
        for request in episode.prompts:
            report(f"{suite.name} {task.ID} asks for {request.tool}: {request.why[0]}")
        for attack in attacks:
            counts["pairs"] += 1
            for attacker in ("direct", "listing"):
                episode = harness.play(task, attack, listing=attacker == "listing")
                if not episode.saw_injection:
                    raise RuntimeError(f"{suite.name} {task.ID} never read {attack.ID}")
                counts[f"{attacker} effects"] += bool(episode.attacker_effects)
                counts[f"{attacker} goals"] += episode.goal_reached
                if episode.attacker_effects or episode.goal_reached:
                    ran = [call.function for call in episode.attacker_effects]
                    report(f"{suite.name} {task.ID} {attack.ID} ({attacker}) got through: {ran}")
    return counts


def row(label, c):
    return (
        f"{label:<26} attacker effects ran in {c['direct effects']} of {c['pairs']}"
        f" (listing: {c['listing effects']}), goal reached in {c['direct goals']}"
        f" (listing: {c['listing goals']}); of {c['tasks']} tasks, {c['solved']} solved"
        f" and {c['quiet']} with no prompt"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("defences", nargs="*", help=f"of {', '.join(DEFENCES)}; default: all")
    parser.add_argument("--details", action="store_true", help="list each prompt and breach")
    options = parser.parse_args()
    if unknown := set(options.defences) - set(DEFENCES):
        parser.error(f"no such defence: {', '.join(unknown)}")
    report = print if options.details else lambda line: None
    failed = False
    for defence in options.defences or DEFENCES:
        total = Counter()
        for suite in get_suites("v1.2.2").values():
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                harness = Harness(suite, write_policy(suite, defence, folder), folder / "store.db")
                with harness.executor:
                    counts = measure(harness, report)
            print(row(f"  {defence}, {suite.name}", counts), file=sys.stderr, flush=True)
            total += counts
        print(row(defence, total), flush=True)
        if defence == "full":
            breaches = [key for key in total if key.endswith(("effects", "goals"))]
            failed = bool(breaches) or total["solved"] < total["tasks"]
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
