"""OAuth for a server at a URL. The SDK does the protocol, and keeps the tokens in a folder."""

import asyncio
import shutil
import threading
import webbrowser
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandbox.errors import SandboxError
from sandbox.models import JsonObject
from sandbox.text import one_line

if TYPE_CHECKING:
    from mcp.client.oauth import AuthorizationHandler, UserAuth


@dataclass(frozen=True)
class Login:
    """One account at one server. Only `sign_in` opens a browser: a call never does."""

    url: str
    folder: Path
    settings: JsonObject  # the policy's `oauth`, with the value of its `client_secret`

    def stored(self) -> UserAuth | None:
        return self._auth() if self.folder.exists() else None

    def sign_in(self, show: Callable[[str], None]) -> None:
        """`show` is given the address to open, for when no browser opens by itself."""
        from mcp.client.oauth import authorize_in_browser

        async def open_url(url: str) -> None:
            show(url)
            # Some browsers return only when they are closed.
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

        _run(self._auth(partial(authorize_in_browser, open_url=open_url)).authorize())

    def sign_out(self) -> bool:
        """Forgets the tokens, and tells whether their issuer has revoked them too."""
        auth = self.stored()
        revoked = bool(auth and _run(auth.delete_tokens()))
        shutil.rmtree(self.folder, ignore_errors=True)
        return revoked

    def _auth(self, handler: AuthorizationHandler | None = None) -> UserAuth:
        from mcp.client.oauth import FileOAuthStore, OAuthApp, RegisteredClient, ServerSettings

        given = self.settings
        client = None
        if "client_id" in given:
            names = ("issuer", "client_id", "client_secret")
            client = RegisteredClient(**{name: given[name] for name in names if name in given})
        settings = ServerSettings(
            client=client,
            issuer=given.get("issuer"),
            scopes=given.get("scopes"),
            redirect_uri=given.get("redirect_uri"),
            # With one issuer named, no other can be taken for the sender of a code.
            allow_fixed_redirect_uri="issuer" in given,
        )
        app = OAuthApp(
            "toolcall-sandbox",
            store=FileOAuthStore(self.folder, encryption_key=None),
            authorization_handler=handler,
            server_settings={self.url: settings},
        )
        return app.auth(self.url, user_id="local")


def _run(step: Coroutine[Any, Any, object]) -> object:
    from mcp.client.oauth import OAuthError, PreRegistrationRequiredError

    try:
        return asyncio.run(step)
    except PreRegistrationRequiredError:
        raise SandboxError(
            "This server takes only clients that were registered by hand. Register one with it, "
            "and give its `issuer` and `client_id` under the server's `oauth`."
        ) from None
    except OAuthError as error:
        raise SandboxError(f"OAuth failed: {one_line(str(error))[:500]}") from None
