"""The guides, followed from top to bottom. That on repositories is tested beside the workspace."""

import re
import socket

import pytest

from tests.agent.server import answers, call, calls, say
from tests.examples.test_docs import ROOT, output
from tests.programs import need


def follow(page, folder, env=None):
    """Writes each block that starts with its file's name, and runs each block of commands."""
    script = ["set -e", "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    text = (ROOT / page).read_text("utf-8")
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "sh":
            script.append(block.replace("8700", str(port)))
        else:
            name = re.match(r"# (\S+)\n", block)[1]
            script.append(f"mkdir -p $(dirname {name}); cat > {name} <<'END'\n{block}END")
    return output(folder, "bash", "-c", "\n".join(script), env=env)


@pytest.mark.slow
def test_putting_an_agent_under_a_policy(serve, tmp_path):
    model = serve(
        calls(call("read_ticket", ticket_id=12)),
        calls(call("refund", order_id=7, amount=40)),
        calls(call("refund", order_id=99, amount=40)),
        say("Done."),
    )
    printed = follow("docs/guide-agent.md", tmp_path, model.env)
    _, named, planted = answers(model.requests[3])
    assert named == "Refunded 40 for order 7." and "approval" in planted
    for text in ("3 passed, 0 failed.", "Done.", '"order_id": 99', "The log verifies", "1 passed"):
        assert text in printed


@pytest.mark.slow
def test_running_in_production(tmp_path):
    need("curl")
    printed = follow("docs/guide-production.md", tmp_path, {"no_proxy": "127.0.0.1"})
    assert printed.count('"value":"Refunded 900 for A7."') == 1
    assert 'sandbox_calls_total{tool="refund",status="ok"} 1' in printed
    assert printed.count("The log verifies") == 2
    assert b"A7." in (tmp_path / "first-part.jsonl").read_bytes()
    assert not any(b"A7." in path.read_bytes() for path in (tmp_path / "state").glob("*.db"))
