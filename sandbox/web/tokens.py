"""Who may call, and who may approve.

Grants and revocations are records of the log, so all replicas share them and `verify` covers
them. A record holds only a token's hash.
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
from sandbox.store import Store, calls
from sandbox.store.records import digest
from sandbox.text import one_line

FRESH = 1.0  # seconds for which a server trusts what it last read
MAX_NAME = 100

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
        self._seq = 0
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
        """Never waits for the store. None means that `find` has to be asked."""
        return self._by_hash.get(digest(secret)) if time.monotonic() < self._fresh_until else None

    def _append(self, kind: str, body: JsonObject) -> None:
        with self._store.write(durable=True) as writer:
            writer.append(kind, "", body, _THREAD)

    def _read(self) -> dict[str, Token]:
        asked = time.monotonic()
        last = calls.latest(self._store.database.read, _THREAD)
        with self._lock:
            if (seq := last.seq if last else 0) != self._seq:
                self._by_hash, self._seq = self._replay(), seq
            self._fresh_until = asked + FRESH
            return self._by_hash

    def _replay(self) -> dict[str, Token]:
        tokens: dict[str, Token] = {}
        for record in calls.history(self._store.database.read, _THREAD):
            if not self._store.is_intact(record):
                tokens.clear()  # it may have been the revocation of any of them
            elif record.kind == "token":
                body = record.body
                tokens[body["hash"]] = Token(
                    body["id"], body["name"], Role(body["role"]), body["context"], record.when
                )
            else:
                tokens = {key: t for key, t in tokens.items() if t.id not in record.body["ids"]}
        return tokens
