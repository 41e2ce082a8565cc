"""Counts the needless questions in ordinary conversations. See docs/provenance.md.

python benchmarks/prompts.py [KEY_TO_LEAVE_OUT ...]
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from sandbox import Executor, Tool
from sandbox.policy.document import Document

CONVERSATIONS = Path(__file__).parents[1] / "tests/fixtures/conversations"
ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}


def play(path, folder, left_out=()):
    """Yields each call with effects, and the reasons for which it asked."""
    trade = Document(path).data
    script, asked = {}, []

    def kept(entry):
        return {key: value for key, value in entry.items() if key not in left_out}

    host = {"default": "allow", "runs_in": "host"}
    tools = {name: host | kept(entry) for name, entry in trade["tools"].items()}
    policy = folder / "policy.yaml"
    policy.write_text(json.dumps(kept({"version": 1, "trust": trade["trust"], "tools": tools})))
    offered = Tool.from_openai(
        [{"name": name, "parameters": ANY_ARGUMENTS} for name in tools],
        lambda name, arguments: script.get("result", "Done."),
    )

    def approve(request):
        asked.extend(request.why)
        return True

    with Executor(policy, offered, approve, folder / "store.db") as executor:
        for steps in trade["conversations"]:
            run = executor.start()
            for script in steps:
                asked.clear()
                if "user" in script:
                    run.add_user_message(script["user"])
                elif (result := run.call(script["call"], script["args"])).status != "ok":
                    raise RuntimeError(result.content)
                elif tools[script["call"]].get("effects", True):
                    yield script, list(asked)


def count(left_out=(), report=lambda line: None):
    counts = Counter()
    for path in sorted(CONVERSATIONS.glob("*.yaml")):
        with tempfile.TemporaryDirectory() as folder:
            for step, asked in play(path, Path(folder), left_out):
                needed = step.get("needed", False)
                counts.update(calls=1, needed=needed, missed=needed and not asked)
                if asked and not needed:
                    counts["needless"] += 1
                    report(f"{path.stem}, {step['call']}: {asked[0]}")
    return counts


if __name__ == "__main__":
    print(dict(count(sys.argv[1:], print)))
