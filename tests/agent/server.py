"""A scripted model behind a real HTTP server on loopback, for OpenAI's APIs and Anthropic's.

    with ModelServer(calls(call("calculator", expression="1+1")), say("Two.")) as model:
        Agent(executor, model.client(), model="scripted").run("1+1?")

Each request takes the next reply. A reply may also be a function from the request to a reply;
`forever=` gives one that answers once the others are used up. A history that OpenAI would
refuse gets a 400, and fails the test when the server is closed.
"""

import itertools
import json
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.agent import forms

_ids = itertools.count(1)


@dataclass
class Raw:
    """A reply as it goes on the wire: a body, or the events of a stream."""

    body: object = None
    status: int = 200
    events: list | None = None
    headers: dict = field(default_factory=dict)
    hang_up: bool = False  # in the middle of the body


def call(name, arguments=None, /, **named):
    text = json.dumps(named, ensure_ascii=False) if arguments is None else arguments
    function = {"name": name, "arguments": text}
    return {"id": f"call_{next(_ids)}", "type": "function", "function": function}


def say(text, finish="stop", **extra):
    return forms.Message({"role": "assistant", "content": text, **extra}, finish)


def calls(*tool_calls, text=None, finish="tool_calls", **extra):
    return say(text, finish, tool_calls=list(tool_calls), **extra)


def failure(status, message, **extra):
    return Raw({"error": {"message": message, **extra}}, status, headers={"retry-after-ms": "1"})


def deltas(*pieces, finish=None, done=True, hang_up=False):
    """A chat stream, delta by delta."""
    events = [{"choices": [{"index": 0, "delta": piece}]} for piece in pieces]
    if finish:
        events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    return Raw(events=events + ["[DONE]"] * done, hang_up=hang_up)


def answers(request):
    """The text of each tool message in a request."""
    history = request.get("messages") or request["input"]
    blocks = (item["content"] for item in history if isinstance(item.get("content"), list))
    kinds = ("function_call_output", "tool_result")
    return [
        item.get("content", item.get("output"))
        for item in itertools.chain(history, *blocks)
        if item.get("role") == "tool" or item.get("type") in kinds
    ]


class ModelServer(ThreadingHTTPServer):
    def __init__(self, *replies, forever=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies = list(replies)
        self.forever = forever
        self.requests = []
        self.keys = []
        self.complaints = []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self._clients = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def client(self, **options):
        import openai

        self._clients.append(openai.OpenAI(base_url=self.url, api_key="scripted-key", **options))
        return self._clients[-1]

    def anthropic_client(self):
        import anthropic

        url = self.url.removesuffix("/v1")
        self._clients.append(anthropic.Anthropic(base_url=url, api_key="scripted-key"))
        return self._clients[-1]

    def async_client(self, **options):
        import openai

        return openai.AsyncOpenAI(base_url=self.url, api_key="scripted-key", **options)

    @property
    def env(self):
        return {
            "OPENAI_BASE_URL": self.url,
            "ANTHROPIC_BASE_URL": self.url.removesuffix("/v1"),
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "scripted-key"),
            "OPENAI_MODEL": "m",
        }

    def __exit__(self, *error):
        for client in self._clients:
            client.close()
        self.shutdown()
        self.server_close()
        assert not self.complaints

    def handle_error(self, request, client_address):
        if not isinstance(error := sys.exception(), ConnectionError):
            self.complaints.append(repr(error))

    def answer(self, path, request):
        self.requests.append(request)
        api = forms.APIS.get(path)
        if api is None:
            return failure(404, "Not found")
        complaint = api.complaint(request)
        if not complaint and not self.replies and not self.forever:
            complaint = "The script has no reply left."
        if complaint:
            self.complaints.append(complaint)
            return failure(400, complaint, type="invalid_request_error")
        reply = self.replies.pop(0) if self.replies else self.forever
        if callable(reply):
            reply = reply(request)
        if isinstance(reply, Raw):
            return reply
        if request.get("stream"):
            return Raw(events=api.events(reply, request))
        return Raw(api.body(reply))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionError("the client was killed")
        self.server.keys.append(self.headers["Authorization"])
        reply = self.server.answer(self.path, json.loads(body))
        if reply.events is None:
            kind, parts = "application/json", [_text(reply.body)]
        else:
            kind, parts = "text/event-stream", [f"data: {_text(e)}\n\n" for e in reply.events]
        self.send_response(reply.status)
        for header in {
            "Content-Type": kind,
            "Transfer-Encoding": "chunked",
            **reply.headers,
        }.items():
            self.send_header(*header)
        self.end_headers()
        for part in parts + [""] * (not reply.hang_up):
            data = part.encode(errors="backslashreplace")
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.close_connection = self.close_connection or reply.hang_up

    def log_message(self, *arguments):
        pass


def _text(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
