"""`sandbox servers login`, against the SDK's own authorization server on loopback."""

import json
import secrets
import socket
import time
import urllib.request
from urllib.parse import urlencode

import pytest
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from typer.testing import CliRunner

from sandbox import Executor
from sandbox.cli.servers import app
from sandbox.errors import PolicyError
from sandbox.mcp import pins
from tests.mcp.helpers import records, web_app


class Issuer:
    """Its user agrees to everything at once. A refresh token works one time."""

    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.authorizations = 0

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        self.authorizations += 1
        code = secrets.token_hex()
        given = params.model_dump(exclude={"state"}) | {"scopes": params.scopes or []}
        expires = time.time() + 300
        self.codes[code] = AuthorizationCode(
            code=code, client_id=client.client_id, expires_at=expires, **given
        )
        return f"{params.redirect_uri}?{urlencode({'code': code, 'state': params.state})}"

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def load_refresh_token(self, client, token):
        return self.refresh.pop(token, None)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def exchange_authorization_code(self, client, grant, scopes=None):
        access, refresh = secrets.token_hex(), secrets.token_hex()
        whose = {"client_id": client.client_id, "scopes": grant.scopes, "resource": grant.resource}
        self.access[access] = AccessToken(token=access, **whose)
        self.refresh[refresh] = RefreshToken(token=refresh, **whose)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    exchange_refresh_token = exchange_authorization_code

    async def revoke_token(self, token):
        self.access.clear()
        self.refresh.clear()


@pytest.fixture
def issuer(monkeypatch):
    issuer = Issuer()

    def make(port):
        issuer.url = f"http://127.0.0.1:{port}"
        settings = AuthSettings(
            issuer_url=issuer.url,
            resource_server_url=f"{issuer.url}/mcp",
            validate_token_resource=True,
            client_registration_options=ClientRegistrationOptions(enabled=True),
            revocation_options=RevocationOptions(enabled=True),
        )
        server = MCPServer("far", auth_server_provider=issuer, auth=settings, log_level="CRITICAL")

        @server.tool()
        def whoami() -> str:
            return f"{get_access_token().scopes} {get_access_token().token}"

        return server.streamable_http_app()

    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    monkeypatch.setattr("webbrowser.open", lambda url: browser.open(url, timeout=30).close())
    with web_app(make):
        yield issuer


@pytest.fixture
def policy(issuer, write_policy):
    def write(top="", **keys):
        tools = {"whoami": {"default": "allow", "effects": False}}
        server = {"url": f"{issuer.url}/mcp", "tools": tools, **keys}
        return write_policy(f"servers: {json.dumps({'far': server})}\n{top}")

    return write


def servers(command, path):
    ran = CliRunner().invoke(app, [command, "far", "--policy", str(path)], catch_exceptions=False)
    assert ran.exit_code == 0, ran.output
    return ran.output


def test_a_login_is_used_refreshed_and_ended(issuer, policy):
    path = policy()
    with pytest.raises(PolicyError, match="sandbox servers login"):
        Executor(path)
    servers("login", path)

    with Executor(path) as executor:
        run = executor.start()
        result = run.call("whoami")
        assert result.content == "[] [secret OAuth token]"
        [first] = issuer.access
        assert first not in repr(result) + json.dumps(records(executor, result))

        issuer.access.clear()
        assert run.call("whoami").content == "[] [secret OAuth token]"
        assert list(issuer.access) not in ([], [first])

        assert "were revoked" in servers("logout", path)
        assert not issuer.refresh
        assert "a person must sign in" in run.call("whoami").content
        assert issuer.authorizations == 1  # no call opens a browser
        servers("login", path)
        assert run.call("whoami").status == "ok"


def test_a_client_that_was_registered_by_hand(issuer, policy, monkeypatch):
    monkeypatch.setenv("CLIENT_SECRET", secret := secrets.token_hex())
    with socket.create_server(("127.0.0.1", 0)) as free:
        callback = f"http://127.0.0.1:{free.getsockname()[1]}/callback"
    issuer.clients["ours"] = OAuthClientInformationFull(
        client_id="ours",
        client_secret=secret,
        redirect_uris=[callback],
        scope="read write",
        token_endpoint_auth_method="client_secret_post",
    )
    client = {"client_id": "ours", "client_secret": "CLIENT_SECRET", "redirect_uri": callback}
    path = policy(oauth={"issuer": issuer.url, "scopes": ["read"], **client})
    servers("login", path)

    with Executor(path) as executor:
        assert executor.start().call("whoami").content.startswith("['read']")
    assert list(issuer.clients) == ["ours"]


def test_a_login_serves_no_other_policy_and_no_tool_can_read_it(policy, kernel):
    above = pins.default_folder().parent.parent
    path = policy(f"tools: {{read_file: {{default: allow, files: {{read: [{above}]}}}}}}")
    servers("login", path)
    [tokens] = pins.default_folder().glob("logins/*/*")
    (above / "beside").write_text("readable")

    with Executor(path) as executor:
        run = executor.start()
        assert run.call("read_file", {"path": str(above / "beside")}).status == "ok"
        assert "hidden" in run.call("read_file", {"path": str(tokens)}).content
    with pytest.raises(PolicyError, match="401"):
        Executor(path.rename(path.with_name("other.yaml")))
