import json

POLICY = """
workdir: workspace
files: {write: [.]}
tools:
  calculator:
    default: allow
    rules: [{deny: 'has(context.role) && context.role == "guest"'}]
  write_file: ask
"""


def test_results_and_exit_codes(cli, write_policy):
    assert cli("call", "calculator").returncode == 2
    write_policy(POLICY)
    done = cli("call", "calculator", "-", input='{"expression": "6*7"}')
    assert (done.returncode, done.stdout, done.stderr) == (0, "42\n", "")
    denied = cli("call", "calculator", '{"expression": "1"}', "--context", '{"role": "guest"}')
    assert (denied.returncode, denied.stdout) == (1, "") and "denied" in denied.stderr
    invalid = cli("call", "calculator", "{", "--json")
    assert (invalid.returncode, json.loads(invalid.stdout)["status"]) == (1, "invalid")


def test_without_a_terminal_a_call_waits_and_runs_once_approved(cli, write_policy, tmp_path):
    write_policy(POLICY)
    call = ("call", "write_file", '{"path": "a.txt", "content": "你好"}', "--json")
    waiting = cli(*call, input="y\n")
    result, file = json.loads(waiting.stdout), tmp_path / "workspace" / "a.txt"
    assert (waiting.returncode, result["status"], file.exists()) == (3, "pending", False)
    assert cli("approvals", "approve", result["id"]).returncode == 0
    done = cli(*call, "--run", result["run_id"])
    assert (done.returncode, json.loads(done.stdout)["id"]) == (0, result["id"])
    assert file.read_text(encoding="utf-8") == "你好"
    assert cli(*call, "--run", result["run_id"]).returncode == 3
