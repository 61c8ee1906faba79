"""The base of the loopback HTTP fakes, and a recorder that stands in for a webhook or a policy URL."""

import json
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


def as_json(status, value, headers=None):
    return status, json.dumps(value).encode(), {"Content-Type": "application/json; charset=utf-8"} | (headers or {})


class Refusal(Exception):
    """Ends a request early, with the arguments of `as_json`."""


@dataclass
class Request:
    method: str
    path: str  # still percent-encoded, since an encoded slash is not a separator
    query: dict
    headers: Message
    body: bytes


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(body) < length:
            raise ConnectionError("the request was cut short")
        while self.headers.get("Transfer-Encoding") == "chunked":
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:size]
            if not size:
                break
        if not (reply := self.server.fake.dispatch(self.command, self.path, self.headers, body)):
            return
        status, content, *rest = reply
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | dict(*rest)).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def handle(self):
        try:
            super().handle()
        except ConnectionError:  # the client timed out or was killed
            self.close_connection = True

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class HttpFake:
    """`fault(method, path, body)` may return a reply, or "lose" to have the work done and the connection dropped.

    There and in `requests`, the path includes the query.
    """

    def __init__(self):
        self.requests, self.fault = [], None
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.fake = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def dispatch(self, method, target, headers, body):
        self.requests.append((method, target, body))
        planted = self.fault and self.fault(method, target, body)
        if planted and planted != "lose":
            return planted
        parts = urlsplit(target)
        query = dict(parse_qsl(parts.query, keep_blank_values=True))
        try:
            reply = self.respond(Request(method, parts.path, query, headers, body))
        except Refusal as refusal:
            reply = as_json(*refusal.args)
        return None if planted else reply

    def respond(self, request):
        """(status, bytes) or (status, bytes, headers)."""
        raise NotImplementedError


class Recorder(HttpFake):
    def __init__(self):
        super().__init__()
        self.bodies = []
        self.answer = lambda body: (200, b"ok")

    def respond(self, request):
        if request.method != "POST":
            return 405, b"", {"Allow": "POST"}
        self.bodies.append(request.body)
        return self.answer(request.body)
