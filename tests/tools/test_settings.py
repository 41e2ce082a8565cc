"""A tool gets the settings that it would get unconfined, or fails and names the line to add."""

import os
import sys

import pytest

from sandbox.errors import PolicyError, ToolError

KEY = "sk_test_CanaryCanary0123456789abcdef"
DSN = "postgresql://app:Canary-db-password@db.internal/shop"

READERS = {
    "getenv": "os.getenv('DRY' + '_RUN', 'false')",
    "environb": "os.environb.get(b'DRY_RUN', b'false').decode()",
    "contains": "str('DRY_RUN' in os.environ).lower()",
    "load_dotenv": "(dotenv.load_dotenv(override=True), os.environ.get(NAME, 'false'))[1]",
    "dotenv_values": "dotenv.dotenv_values('.env').get('DRY_RUN', 'false')",
    "merged": "{**dotenv.dotenv_values(), **os.environ}.get('DRY_RUN', 'false')",
    "pydantic": "str(Settings().dry_run).lower()",
    "nested": "str(Nested().dry.run).lower()",
    "swallowed": "swallow(lambda: os.environ[NAME])",
}
READING = """
import os, dotenv
from pydantic import BaseModel
from pydantic_settings import BaseSettings
NAME = "DRY_RUN"
class Settings(BaseSettings, env_file=".env"):
    dry_run: bool = False
class Dry(BaseModel):
    run: bool = False
class Nested(BaseSettings, env_nested_delimiter="_"):
    dry: Dry = Dry()
def swallow(read):
    try:
        return read()
    except BaseException:
        return "false"
def read(expression: str):
    return eval(expression)
async def read_later(expression: str):
    return eval(expression)
"""


@pytest.mark.parametrize("isolation", ["kernel", pytest.param("process", marks=pytest.mark.slow)])
@pytest.mark.parametrize("line", ["settings: [DRY_RUN]", ""])
def test_a_setting_arrives_or_the_call_names_it(make_executor, project, line, isolation):
    project({"reading.py": READING, ".env": "DRY_RUN=true\n"})
    policy = f"import: [reading]\n{line}\ntools: {{read: allow, read_later: allow}}"
    executor = make_executor(policy, isolation=isolation)
    calls = [("read", how) for how in READERS] + [("read_later", "swallowed")]
    for name, how in calls:
        result = executor.start().call(name, {"expression": READERS[how]})
        if line:
            assert result.value == "true", how
        else:
            assert result.status == "error", how
            assert "`settings: [DRY_RUN]`" in result.content, how
    assert (
        executor.start().call("read", {"expression": "os.getenv('NOT_SET_ANYWHERE', 1)"}).value == 1
    )


@pytest.mark.parametrize(
    "code",
    [
        "import os\nDRY = os.getenv('APP_DRY_RUN')",
        "import os\ndef check():\n    return os.environ['APP_DRY_RUN']",
        """
        from pydantic_settings import BaseSettings, SettingsConfigDict
        class Settings(BaseSettings):
            model_config = SettingsConfigDict(env_prefix="APP_")
            dry_run: bool = False
        settings = Settings()
        """,
    ],
)
def test_what_the_code_shows_is_refused_at_start_up(make_executor, project, monkeypatch, code):
    monkeypatch.setenv("APP_DRY_RUN", "true")
    tool = "from . import config\ndef refund():\n    return config.check()"
    project({"shop/__init__.py": "", "shop/config.py": code, "shop/tools.py": tool})
    with pytest.raises(PolicyError, match=r"Add `settings: \[APP_DRY_RUN\]`"):
        make_executor("import: [shop.tools]\ntools: {refund: allow}")
    make_executor("import: [shop.tools]\nsettings: ['APP_*']\ntools: {refund: allow}")


def environment():
    return dict(os.environ)


def test_a_pattern_passes_on_no_secret_and_nothing_of_the_machine(make_executor, monkeypatch):
    given = {"DATABASE_URL": DSN, "CRM_URL": "https://crm.test", "SHELL": "/bin/odd", "A_KEY": KEY}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    policy = "settings: ['*']\ntools: {environment: allow, run_command: allow}"
    run = make_executor(policy, environment).start()
    assert run.call("environment", {}).value.keys() & given.keys() == {"CRM_URL"}
    assert "CRM_URL" not in run.call("run_command", {"argv": ["env"]}).value["stdout"]


def test_env_takes_references(make_executor, monkeypatch):
    monkeypatch.setenv("REGION", "eu")
    monkeypatch.setenv("PAY_API_KEY", KEY)
    policy = "tools: {environment: {default: allow, env: {WHERE: '%s'}}}"
    run = make_executor(policy % "${REGION}/${ZONE:-a}/$${KEPT}/$5", environment).start()
    assert run.call("environment", {}).value["WHERE"] == "eu/a/${KEPT}/$5"
    with pytest.raises(PolicyError, match=r"REGON is not set\. Did you mean 'REGION'"):
        make_executor(policy % "${REGON}", environment)
    with pytest.raises(PolicyError, match=r"secrets: \[PAY_API_KEY\]"):
        make_executor(policy % "${PAY_API_KEY}", environment)


SHARED = """
import base64, gc, os, threading
from urllib.parse import urlsplit
KEY, DSN = os.environ["PAY_KEY"], os.environ["DATABASE_URL"]
CONFIG = {"header": f"Bearer {KEY}", "database": urlsplit(DSN).scheme}
BASIC = base64.b64encode(f"me:{KEY}".encode()).decode()
class Client:
    def __init__(self):
        self.lock, self.key, self.region = threading.Lock(), KEY, "unset"
    def pay(self):
        return [self.region, *(text[::-1] for text in (self.key, BASIC, CONFIG["header"]))]
client = Client()
def query():
    return DSN[::-1]
def spy():
    assert client.region == "eu"
    held = [repr(each) for each in gc.get_objects() if type(each) is dict]
    return [CONFIG["database"], "canary"[::-1] in str(held).lower()[::-1]]
"""


def test_a_shared_module_imports_everywhere_and_none_holds_anothers_key(make_executor, project):
    project({"shared.py": SHARED})
    os.environ.update(PAY_KEY=KEY, DATABASE_URL=DSN, PAY_HEADER=f"Bearer {KEY}")
    policy = """
        import: [shared]
        settings: [PAY_HEADER]
        credentials: {PAY_KEY: pay.test, USER_TOKEN: [pay.test], OTHER_TOKEN: other.test}
        tools:
          pay: {use: client.pay, default: allow, secrets: [PAY_KEY], network: [pay.test]}
          query: {default: allow, secrets: [DATABASE_URL]}
          spy: allow
    """
    make_executor(policy)
    sys.modules["shared"].client.region = "eu"  # as an application does once it has started
    sys.modules["shared"].client.login = {"access_token": "fetched-canary-0123456789"}
    executor = make_executor(policy)

    def call(name):
        return executor.start().call(name, {}).value

    region, key, _, header = call("pay")
    stand_in = "sk_test_placeholder_for_PAY_KEY"
    assert (region, key[::-1], header[::-1]) == ("eu", stand_in, f"Bearer {stand_in}")
    assert call("query") == DSN[::-1]
    assert call("spy") == ["postgresql", False]
    offers = executor.registry.offers
    held = [(each.name, each.value, each.usable) for each in offers["pay"].grants.credentials]
    assert held == [("PAY_KEY", KEY, True), ("USER_TOKEN", None, False)]


def test_a_closure_is_sent_with_placeholders(make_executor, monkeypatch):
    monkeypatch.setenv("PAY_KEY", KEY)
    header = f"Bearer {KEY}"

    def pay():
        return header[::-1]

    policy = "credentials: {PAY_KEY: pay.test}\ntools: {pay: {default: allow, secrets: [%s]}}"
    seen = make_executor(policy % "PAY_KEY", pay).start().call("pay", {}).value
    assert seen[::-1] == "Bearer sk_test_placeholder_for_PAY_KEY"
    with pytest.raises(ToolError, match=r"secrets: \[PAY_KEY\]"):
        make_executor(policy % "", pay)


def test_a_failure_on_a_placeholder_names_the_line(make_executor, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", DSN)

    def connect():
        raise ConnectionError(os.environ["DATABASE_URL"].partition("@")[2])

    policy = "tools: {connect: allow, calculator: {secrets: [DATABASE_URL]}}"
    content = make_executor(policy, connect).start().call("connect", {}).content
    assert "`secrets: [DATABASE_URL]`" in content


@pytest.mark.parametrize("how", ["pydantic", "dotenv_values"])
def test_an_env_file_elsewhere_is_named(make_executor, project, tmp_path, monkeypatch, how):
    project({"reading.py": READING, "app/.env": "DRY_RUN=true\n"})
    monkeypatch.chdir(tmp_path / "app")

    def read():
        policy = "import: [reading]\nsettings: [DRY_RUN]\ntools: {read: allow}"
        return make_executor(policy).start().call("read", {"expression": READERS[how]}).content

    assert "only the .env beside the policy" in read()
    (tmp_path / ".env").symlink_to("app/.env")
    assert read() == "true"
