"""Who may call, and who may approve.

Grants and revocations are records of the log, so all replicas share them and `verify` covers
them. So are the console's sessions. A record holds only the hash of a secret.
"""

import secrets
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum

from sandbox.errors import SandboxError
from sandbox.models import Json, JsonObject
from sandbox.store import calls
from sandbox.store.records import Entry, digest, now
from sandbox.store.runs import pairs
from sandbox.store.store import Store
from sandbox.store.writer import Change
from sandbox.text import one_line

FRESH = 1.0  # seconds for which a server trusts what it last read
MAX_NAME = 100
SESSION_LIFETIME = 7 * 24 * 3600  # seconds

_THREAD = "tokens"  # stands in the place of a call's id, by which the log is indexed


class Role(StrEnum):
    CALLER = "caller"
    APPROVER = "approver"
    RELAY = "relay"  # answers for named approvers, as a chat bot does
    MONITOR = "monitor"  # reads /metrics


@dataclass(frozen=True, slots=True)
class Token:
    id: str
    name: str
    role: Role
    context: JsonObject  # only runs whose context has these entries exist for the holder
    created: datetime
    groups: tuple[str, ...] = ()  # of an approver, for a policy's `approvers`
    relays_for: tuple[str, ...] = ()  # the approvers whose answers a relay may pass on
    via: str | None = None  # the relay that speaks for this approver

    def admits(self, context: JsonObject) -> bool:
        """Whether a run with this context exists for the holder."""
        return pairs(self.context) <= pairs(context)

    def through(self, relay: Token) -> Token:
        """This approver as a relay presents them. Revoking either token ends the answer."""
        return replace(self, id=f"{self.id}+{relay.id}", via=relay.name)

    def as_json(self) -> JsonObject:
        return {
            "id": self.id,
            "name": self.name,
            "role": self.role,
            "context": self.context,
            "groups": self.groups,
            "relays_for": self.relays_for,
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

    def create(
        self,
        name: str,
        role: Role,
        context: Mapping[str, Json] | None = None,
        groups: Sequence[str] = (),
        relays_for: Sequence[str] = (),
    ) -> str:
        """Gives the secret, which is stored nowhere."""
        for each in (name, *groups):
            if not 0 < len(each) <= MAX_NAME or one_line(each.strip()) != each:
                raise SandboxError(
                    f"The name of a token or a group is 1 to {MAX_NAME} visible characters,"
                    " with no space at either end."
                )
        if groups and role is not Role.APPROVER:
            raise SandboxError("Only an approver's token has groups.")
        if bool(relays_for) != (role is Role.RELAY):
            raise SandboxError("A relay, and only a relay, names its approvers with --for.")
        for each in relays_for:
            if not self.approvers(each):
                raise SandboxError(f"No approver is named {each[:80]!r}. Make that token first.")
        secret = f"sbx_{role}_{secrets.token_urlsafe(32)}"
        grant = {"name": name, "role": role, "context": dict(context or {}), "hash": digest(secret)}
        grant |= {"groups": list(groups), "relays_for": list(relays_for)}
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

    def approvers(self, name: str) -> list[Token]:
        return [each for each in self.in_force() if (each.name, each.role) == (name, Role.APPROVER)]

    def find(self, secret: str) -> Token | None:
        return self._read().get(digest(secret))

    def remembered(self, secret: str) -> Token | None:
        """A caller's token that was in force a moment ago. Never waits for the store."""
        token = self._by_hash.get(digest(secret)) if time.monotonic() < self._fresh_until else None
        return token if token and token.role is Role.CALLER else None

    def is_in_force(self, token: Token) -> bool:
        return not self.is_revoked(token.name, token.id, token.created)

    def is_revoked(self, name: str, token_id: str | None, since: datetime) -> bool:
        """Whether an answer given at `since` has lost its authority.

        An answer that names no token is judged by its approver's name.
        """
        ids = {token.id for token in self.in_force()}
        if token_id:
            return not ids.issuperset(token_id.split("+"))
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
                    body["id"],
                    body["name"],
                    Role(body["role"]),
                    body["context"],
                    record.when,
                    tuple(body.get("groups", ())),
                    tuple(body.get("relays_for", ())),
                )
            else:
                for key in [key for key in tokens if tokens[key].id in record.body["ids"]]:
                    if (token := tokens.pop(key)).role is Role.APPROVER:
                        self._revoked[token.name] = record.when
        return tokens


def _session(secret: str) -> str:
    return f"session_{digest(secret)}"
