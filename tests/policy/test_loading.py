import json

import jsonschema_rs
import pytest

from sandbox.errors import PolicyError
from sandbox.grants import Destination
from sandbox.models import Verdict
from sandbox.policy import FilesSpec, WebhookSpec, load_policy
from sandbox.policy.shape import SCHEMA_FILE

FULL = """
import: [tools.py]
workdir: workspace
isolation: process
limits: {timeout: 500ms, memory: 1GiB, processes: 0}
files: {read: [.], hide: [.env], forbid: [.git]}
approvals: {expire: 2h, webhook: {url: "https://hooks.test/a", secret: HOOK_KEY}}
tools:
  calculator: allow
  mail:
    use: send_email
    runs_in: host
    description: 发送邮件
    limits: {timeout: 2m, output: 10 kB}
    network: [Example.com, smtp.test:587, "*.cdn.test", "[::1]:80", {host: db.test, private: true}]
    secrets: [SMTP_PASSWORD]
    env: {PORT: 587, COUNTRY: no, ZIP: 01234}
    sensitive: [body]
    rules:
      - ask: args.to != ""
"""


def test_every_key_is_read(write_policy, tmp_path):
    policy = load_policy(write_policy(FULL))
    mail = policy.tools["mail"]
    assert (policy.imports, policy.workdir) == ((tmp_path / "tools.py",), tmp_path / "workspace")
    assert policy.isolation == "process"
    assert policy.files == FilesSpec(read=(".",), hide=(".env",), forbid=(".git",))
    assert policy.approval_expiry == 7200
    assert policy.webhook == WebhookSpec("https://hooks.test/a", "HOOK_KEY")
    assert policy.tools["calculator"].default is Verdict.ALLOW
    assert (mail.use, mail.runs_in, mail.default) == ("send_email", "host", Verdict.DENY)
    assert mail.limits == {"timeout": 120, "memory": 2**30, "processes": 0, "output": 10_000}
    assert mail.env == {"PORT": "587", "COUNTRY": "no", "ZIP": "01234"}
    assert mail.network == (
        Destination("example.com"),
        Destination("smtp.test", (587,)),
        Destination("*.cdn.test"),
        Destination("::1", (80,)),
        Destination("db.test", private=True),
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "policy.yaml"
    path.write_text("version: 1" + FULL, encoding=encoding, newline="\r\n")
    mail = load_policy(path).tools["mail"]
    assert (mail.description, mail.rules[0].record.line) == ("发送邮件", 20)


def test_a_file_written_as_json_keeps_its_emoji(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(json.dumps({"version": 1, "tools": {"t": {"description": "Ships 📦"}}}))
    assert load_policy(path).tools["t"].description == "Ships 📦"


def test_another_encoding_is_named(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text("version: 1\n# café au lait\n", encoding="cp1252")
    with pytest.raises(PolicyError, match=r":2: .*Save the file as UTF-8"):
        load_policy(path)


def rule(text):
    return f"tools:\n  t:\n    rules:\n      - {text}"


MISTAKES = [
    ("tool: {}", 2, "Did you mean 'tools'"),
    ("tools:\n  t:\n    defualt: allow", 4, "Did you mean 'default'"),
    ("tools:\n  t: alow", 3, "Did you mean 'allow'"),
    ("tools:\n  t:", 3, "allow or ask or deny"),
    ("tools:\n  t: allow\n  t: deny", 4, "already set on line 3"),
    ("tools:\n\tt: allow", 3, "spaces, not tabs"),
    ("tools:\n  my tool: allow", 3, "cannot name a tool"),
    ("tools: {}\n---\ntools: {}", 4, "second YAML document"),
    ("limits:\n  cpu: 1\n  timeout:\u00a01\n  disk: 1", 5, "Line 4 has a no-break space"),
    ("import: tools.py", 2, "[brackets]"),
    ("limits: {timeout: 10 parsecs}", 2, "such as 10s"),
    ("limits: {timeout: 0}", 2, "more than zero"),
    ("limits: {timeout: -1}", 2, "not a duration"),
    ("limits: {memory: 512}", 2, "such as 512MB"),
    ("limits: {processes: -1}", 2, "minimum of 0"),
    ("budget: {max: 5}", 2, "'sum'"),
    ("budget: {window: 1h}", 2, "needs 'calls'"),
    ("budget: {sum: args.amount, max: 5}", 2, "Move this to one"),
    ("tools:\n  t:\n    network:\n      - a.test\n      - https://a.test/", 6, "no scheme or path"),
    ("tools:\n  t: {network: ['a.test:99999']}", 3, "not a destination"),
    ("tools:\n  t: {network: ['*']}", 3, "*.host"),
    ("tools:\n  t: {network: ['0x7f.1']}", 3, "usual form"),
    ("tools:\n  t: {network: [*.a.test]}", 3, "single quotes"),
    ("tools:\n  t: {env: {V: 1.10}}", 3, "single quotes"),
    ("tools:\n  t: {env: {A: b}, secrets: [A]}", 3, "also a secret"),
    ("tools:\n  t: {irreversible: yes}", 3, "true or false"),
    ("tools:\n  a: &a {sensitive: [x]}\n  b: {<<: *a, sensitive: []}", 4, "would replace"),
    (rule("deny: ! within(args.path, 'a')"), 5, "as a tag"),
    (rule("deny: !has(args.path)"), 5, "as a tag"),
    (rule('deny: "a" in args.list'), 5, "single quotes"),
    (rule("deny: args.a = 1"), 5, "Write =="),
    (rule("deny: args.a and args.b"), 5, "Write &&"),
    (rule("deny: arg.a > 1"), 5, "Did you mean 'args'"),
    (rule("deny: amount > 1"), 5, "args.amount"),
    (rule("deny: len(args.a) > 1"), 5, "write size(x)"),
    (rule("deny: args.a.any(x, x)"), 5, "write list.exists"),
    (rule("deny: args.a == None"), 5, "write null"),
    (rule("deny: args.a == “b”"), 5, "LEFT DOUBLE QUOTATION MARK"),
    (rule("deny: args.a\u00a0> 1"), 5, "NO-BREAK SPACE"),
    (rule('deny: args.a = "thé and len"'), 5, "Write =="),
    (rule(r'deny: args.a.matches("\d")'), 5, r'r"\d+"'),
    (rule(r'deny: "\ud800"'), 5, "no character"),
    (r'"\ud800": 1', 2, "no character"),
    (r'workdir: "data\01"', 2, "no character"),
    (r'workdir: "\U00110000"', 2, "no character"),
    (r'workdir: "\U99999999"', 2, "no character"),
    ("...\n%YAML 1.3\n---", 3, "no such version"),
    ("```", 2, "Markdown fence"),
    (rule("deny: size(args.a)"), 5, "neither true nor false"),
    (rule("deny: args.a.matches('(')"), 5, "RE2"),
    (rule("deny: args.a.matches(args.b)"), 5, "fixed pattern"),
    (rule("{allow: 'true', deny: 'true'}"), 5, "exactly one of"),
    (rule("{deny: 'true', always: true}"), 5, "only with 'ask'"),
    ("servers:\n  s: {tools: {}}", 3, "exactly one of command, url"),
    ("servers:\n  s:\n    command: [x]\n    tools:\n      t: {network: []}", 6, "up to the server"),
    ("tools: {t: allow}\nservers:\n  s: {command: [x], tools: {t: ask}}", 4, "`use: t`"),
    ("tests:\n  - {call: t}", 3, "'expect'"),
    ("tools: " + "[" * 100 + "]" * 100, 2, "nested too deeply"),
]


@pytest.mark.parametrize(("text", "line", "fix"), MISTAKES)
def test_a_mistake_names_file_line_and_fix(write_policy, text, line, fix):
    path = write_policy(text)
    with pytest.raises(PolicyError) as raised:
        load_policy(path)
    assert str(raised.value).startswith(f"{path}:{line}: ")
    assert fix in str(raised.value)


def test_a_missing_or_empty_file_says_what_to_do(tmp_path):
    with pytest.raises(PolicyError, match="sandbox init"):
        load_policy(tmp_path / "policy.yaml")
    (tmp_path / "policy.yaml").touch()
    with pytest.raises(PolicyError, match="version: 1"):
        load_policy(tmp_path / "policy.yaml")


def test_a_secret_written_in_place_of_its_name_is_not_repeated(write_policy):
    with pytest.raises(PolicyError) as raised:
        load_policy(write_policy("tools:\n  t: {secrets: ['KEY=hunter2']}"))
    assert "hunter2" not in str(raised.value)


def test_anchors_share_settings(write_policy):
    text = "tools:\n  a: &a {default: ask, secrets: [K]}\n  b: {<<: *a, default: allow}"
    shared = load_policy(write_policy(text)).tools["b"]
    assert (shared.default, shared.secrets) == (Verdict.ALLOW, ("K",))


def test_aliases_cannot_repeat_a_long_text(write_policy):
    with pytest.raises(PolicyError, match="repeats too much"):
        load_policy(write_policy(f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 300}]"))


def test_aliases_cannot_blow_up(write_policy):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 7)]
    with pytest.raises(PolicyError, match="repeats too much"):
        load_policy(write_policy("\n".join(["a0: &a0 x", *levels])))


def test_a_servers_tools_carry_its_grants(write_policy):
    policy = load_policy(
        write_policy("""
        limits: {timeout: 5s}
        servers:
          files:
            command: [server, --port, 80]
            files: {read: [docs]}
            tools: {read_doc: {use: read_file, default: allow}}
          remote:
            url: https://mcp.test/mcp
            headers: {Authorization: "Bearer ${TOKEN}"}
        """)
    )
    tool, remote = policy.tools["read_doc"], policy.servers["remote"]
    assert policy.servers["files"].command == ("server", "--port", "80")
    assert (tool.server, tool.use, tool.files.read) == ("files", "read_file", ("docs",))
    assert tool.limits == {"timeout": 5}
    assert (remote.url, remote.secrets) == ("https://mcp.test/mcp", ("TOKEN",))


def test_the_schema_for_editors_is_a_valid_schema():
    assert jsonschema_rs.meta.is_valid(json.loads(SCHEMA_FILE.read_bytes()))
