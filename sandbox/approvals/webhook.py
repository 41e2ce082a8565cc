"""Announces new requests, signed as the Standard Webhooks specification describes."""

import base64
import hmac
import logging
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from queue import Full, Queue
from typing import TYPE_CHECKING

from sandbox.approvals.values import ApprovalRequest
from sandbox.forks import PerProcess
from sandbox.store.records import to_json

if TYPE_CHECKING:
    from sandbox.policy import Policy

PAUSES = (0.0, 1.0, 5.0)  # seconds before each try
TIMEOUT = 5.0
MAX_QUEUED = 1_000

_ANNOUNCED = ("id", "run_id", "tool", "context", "expires", "why", "needs", "batch", "revision")

log = logging.getLogger("sandbox.approvals")


def webhook_of(policy: Policy, variables: Mapping[str, str]) -> PerProcess[Webhook] | None:
    if (hook := policy.webhook) is None:
        return None
    try:
        if not (secret := variables.get(hook.secret)):
            raise ValueError("it is not set")
        encoded = secret.removeprefix("whsec_")
        key = secret.encode() if encoded == secret else base64.b64decode(encoded + "==")
    except ValueError as error:
        problem = f"The webhook's secret {hook.secret} cannot be used: {error}."
        where = ("approvals", "webhook", "secret")
        raise policy.error(where, f"{problem} Set it, or put it in .env.") from None
    return PerProcess(lambda: Webhook(hook.url, key))


class Webhook:
    """Sends from a thread of its own. A failure is logged, and the request waits all the same."""

    def __init__(self, url: str, key: bytes) -> None:
        self._url = url
        self._key = key
        self._queue: Queue[ApprovalRequest | None] = Queue(MAX_QUEUED)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._drain, name="webhook", daemon=True)
        self._thread.start()

    def announce(self, request: ApprovalRequest) -> None:
        try:
            self._queue.put_nowait(request)
        except Full:
            log.error("%s is not announced: the webhook is %d behind.", request.id, MAX_QUEUED)

    def close(self) -> None:
        """Gives what is queued one more try, for a short while."""
        self._closing.set()
        with suppress(Full):
            self._queue.put(None, timeout=TIMEOUT)
        self._thread.join(TIMEOUT)

    def _drain(self) -> None:
        while request := self._queue.get():
            # No arguments: they may be sensitive, and a hook often ends in a chat room.
            fields = request.as_json()
            data = {name: fields[name] for name in _ANNOUNCED}
            event = {"type": "approval.requested", "timestamp": fields["created"], "data": data}
            # A receiver drops a message whose id it has seen.
            message_id = request.id + (f"_{request.revision}" if request.revision else "")
            for pause in PAUSES:
                is_last = self._closing.wait(pause)
                if self._post(message_id, to_json(event)) or is_last:
                    break

    def _post(self, message_id: str, body: str) -> bool:
        import httpx2

        sent = str(int(time.time()))
        mac = hmac.digest(self._key, f"{message_id}.{sent}.{body}".encode(), "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": sent,
            "webhook-signature": f"v1,{base64.b64encode(mac).decode()}",
        }
        try:  # Streamed, so that the answer's body is never read. No redirect is followed.
            with httpx2.stream(
                "POST", self._url, content=body, headers=headers, timeout=TIMEOUT
            ) as reply:
                problem = None if reply.is_success else f"status {reply.status_code}"
        except Exception as error:  # the thread must live on for the next request
            problem = f"{type(error).__name__}: {error}"
        if problem:
            log.warning("The webhook did not take %s: %s", message_id, problem)
        return problem is None
