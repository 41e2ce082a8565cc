"""A web service on loopback that remembers what it was sent, and answers as a test tells it to."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk_test_51Zq8vR3mWx7Lp2Nd9Kt4Hb6"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections += 1

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._answer
        raise AttributeError(name)

    def _answer(self):
        self.body = b""
        if self.headers.get("Transfer-Encoding") == "chunked":
            while size := int(self.rfile.readline(), 16):
                self.body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.heard.append(Heard(self))
        self.server.answer(self)

    def reply(self, body=b"{}", status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.start(
            status, **{"Content_Type": "application/json"} | headers, Content_Length=len(body)
        )
        if self.command != "HEAD":
            self.wfile.write(body)

    def start(self, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


class Heard:
    def __init__(self, request):
        self.method, self.path = request.command, request.path
        self.headers, self.body = request.headers, request.body

    def __repr__(self):
        return f"{self.method} {self.path}\n{self.headers}{self.body[:2000]!r}"


class Service(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None, address="127.0.0.1"):
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, 0), Handler)
        self.tls, self.port = tls, self.server_port
        self.heard, self.connections = [], 0
        self.answer = Handler.reply
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def finish_request(self, request, address):
        with suppress(OSError):
            if self.tls:
                request = self.tls.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, address)

    def close(self):
        self.shutdown()
        self.server_close()
