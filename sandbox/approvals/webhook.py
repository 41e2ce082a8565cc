"""Announces new requests, signed as the Standard Webhooks specification describes."""

import base64
import hmac
import logging
import threading
import time
from queue import Empty, Full, Queue

from sandbox.approvals.values import ApprovalRequest
from sandbox.store.records import to_json

PAUSES = (0.0, 1.0, 5.0)  # seconds before each try
TIMEOUT = 5.0
MAX_QUEUED = 1_000

log = logging.getLogger("sandbox.approvals")


class Webhook:
    """Sends from a thread of its own. A failure is logged, and the request waits all the same."""

    def __init__(self, url: str, secret: str) -> None:
        self._url = url
        encoded = secret.removeprefix("whsec_")
        self._key = secret.encode() if encoded == secret else base64.b64decode(encoded + "==")
        self._queue: Queue[ApprovalRequest] = Queue(MAX_QUEUED)
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def announce(self, request: ApprovalRequest) -> None:
        with self._lock:
            try:
                self._queue.put_nowait(request)
            except Full:
                log.error("%s is not announced: the webhook is %d behind.", request.id, MAX_QUEUED)
            if self._thread is None:
                self._thread = threading.Thread(target=self._drain, name="webhook", daemon=True)
                self._thread.start()

    def close(self) -> None:
        """Gives what is queued one more try, for a short while."""
        self._closing.set()
        if (thread := self._thread) is not None:
            thread.join(TIMEOUT)

    def _drain(self) -> None:
        while True:
            with self._lock:
                try:
                    request = self._queue.get_nowait()
                except Empty:
                    self._thread = None
                    return
            self._deliver(request)

    def _deliver(self, request: ApprovalRequest) -> None:
        from http.client import HTTPException

        # No arguments: they may be sensitive, and a hook often ends in a chat room.
        fields = request.as_json()
        data = {name: fields[name] for name in ("id", "run_id", "tool", "context", "expires")}
        body = to_json({"type": "approval.requested", "timestamp": fields["created"], "data": data})
        for pause in PAUSES:
            last = self._closing.wait(pause)
            try:
                self._post(request.id, body)
                return
            except (OSError, HTTPException, ValueError) as error:
                log.warning("The webhook did not take %s: %s", request.id, error)
            if last:
                return

    def _post(self, message_id: str, body: str) -> None:
        from urllib import request as http

        sent = str(int(time.time()))
        mac = hmac.digest(self._key, f"{message_id}.{sent}.{body}".encode(), "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": sent,
            "webhook-signature": f"v1,{base64.b64encode(mac).decode()}",
        }
        # Only these handlers: no redirect is followed, and no other scheme is opened.
        opener = http.OpenerDirector()
        for handler in (
            http.ProxyHandler,
            http.HTTPHandler,
            http.HTTPSHandler,
            http.UnknownHandler,
        ):
            opener.add_handler(handler())
        with opener.open(http.Request(self._url, body.encode(), headers), timeout=TIMEOUT) as reply:
            if not 200 <= reply.status < 300:
                raise OSError(f"it answered with status {reply.status}")
