"""Who may call, and who may approve.

Grants and revocations are records of the log, so all replicas share them and `verify` covers
them. So are the console's sessions. A record holds only the hash of a secret.
"""

import secrets
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from sandbox.errors import SandboxError
from sandbox.models import Json, JsonObject
from sandbox.store import calls
from sandbox.store.records import Entry, digest, now
from sandbox.store.store import Change, Store
from sandbox.text import one_line

FRESH = 1.0  # seconds for which a server trusts what it last read
MAX_NAME = 100
SESSION_LIFETIME = 7 * 24 * 3600  # seconds

_THREAD = "tokens"  # stands in the place of a call's id, by which the log is indexed


class Role(StrEnum):
    CALLER = "caller"
    APPROVER = "approver"


@dataclass(frozen=True, slots=True)
class Token:
    id: str
    name: str
    role: Role
    context: JsonObject  # only runs whose context has these entries exist for the holder
    created: datetime

    def as_json(self) -> JsonObject:
        return {
            "id": self.id,
            "name": self.name,
            "role": self.role,
            "context": self.context,
            "created": self.created.isoformat(),
        }


class Tokens:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._by_hash: dict[str, Token] = {}
        self._revoked: dict[str, datetime] = {}  # an approver's name, and its latest revocation
        self._last = ""  # the hash of the latest record that has been read
        self._fresh_until = 0.0

    def create(self, name: str, role: Role, context: Mapping[str, Json] | None = None) -> str:
        """Gives the secret, which is stored nowhere."""
        if not name.strip() or len(name) > MAX_NAME or one_line(name) != name:
            raise SandboxError(f"A token's name is 1 to {MAX_NAME} visible characters.")
        secret = f"sbx_{role}_{secrets.token_urlsafe(32)}"
        grant = {"name": name, "role": role, "context": dict(context or {}), "hash": digest(secret)}
        self._append("token", {"id": f"token_{secrets.token_hex(6)}", **grant})
        return secret

    def revoke(self, name_or_id: str) -> list[Token]:
        found = [token for token in self.in_force() if name_or_id in (token.id, token.name)]
        if not found:
            raise SandboxError(f"There is no token {name_or_id[:80]!r}. See `sandbox tokens list`.")
        self._append("token_revocation", {"ids": [token.id for token in found]})
        return found

    def in_force(self) -> list[Token]:
        return list(self._read().values())

    def find(self, secret: str) -> Token | None:
        return self._read().get(digest(secret))

    def remembered(self, secret: str) -> Token | None:
        """A caller's token that was in force a moment ago. Never waits for the store."""
        token = self._by_hash.get(digest(secret)) if time.monotonic() < self._fresh_until else None
        return token if token and token.role is Role.CALLER else None

    def is_revoked(self, name: str, token_id: str | None, since: datetime) -> bool:
        """Whether an answer given at `since` has lost its authority.

        An answer that names no token is judged by its approver's name.
        """
        ids = {token.id for token in self.in_force()}
        if token_id:
            return token_id not in ids
        return name in self._revoked and self._revoked[name] >= since

    def sign_in(self, token: Token) -> str:
        """Gives the secret of a new console session, which is no use as a token."""
        secret = secrets.token_urlsafe(32)
        self._append("sign_in", {"token": token.id, "name": token.name}, _session(secret))
        return secret

    def sign_out(self, secret: str) -> None:
        self._append("sign_out", {}, _session(secret))

    def signed_in(self, secret: str) -> Token | None:
        """Reads the store each time, so that signing out counts at once on every replica."""
        last = calls.latest(self._store.read, _session(secret))
        if last is None or last.kind != "sign_in" or not self._store.is_intact(last):
            return None
        if now() > last.time + SESSION_LIFETIME * 1_000_000:
            return None
        return next((token for token in self.in_force() if token.id == last.body["token"]), None)

    def _append(self, kind: str, body: JsonObject, thread: str = _THREAD) -> None:
        self._store.commit(Change([Entry(kind, "", body, thread)], durable=True))

    def _read(self) -> dict[str, Token]:
        asked = time.monotonic()
        last = calls.latest(self._store.read, _THREAD)
        with self._lock:
            if (latest := last.hash if last else "") != self._last:
                self._by_hash, self._last = self._replay(), latest
            self._fresh_until = asked + FRESH
            return self._by_hash

    def _replay(self) -> dict[str, Token]:
        tokens: dict[str, Token] = {}
        for record in calls.history(self._store.read, _THREAD):
            if not self._store.is_intact(record):
                tokens.clear()  # it may have been the revocation of any of them
            elif record.kind == "token":
                body = record.body
                tokens[body["hash"]] = Token(
                    body["id"], body["name"], Role(body["role"]), body["context"], record.when
                )
            else:
                for key in [key for key in tokens if tokens[key].id in record.body["ids"]]:
                    if (token := tokens.pop(key)).role is Role.APPROVER:
                        self._revoked[token.name] = record.when
        return tokens


def _session(secret: str) -> str:
    return f"session_{digest(secret)}"
