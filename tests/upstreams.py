"""A mock model server on loopback, which answers with whatever a test's function returns."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from replay_service.dialects import chat
from replay_service.dialects.base import Reply
from replay_service.dialects.rendering import Form, render
from replay_service.pacing.pieces import split_builtin

SSE = {"content-type": "text/event-stream"}


@dataclass
class Answer:
    chunks: object  # bytes, one after another
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "application/json"})
    cut: bool = False


@dataclass
class Seen:
    path: str
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)


def answer_with(turn, stream=False, dialect=chat.DIALECT, reply_id="upstream"):
    rendered = render(dialect, Reply(turn, reply_id, "live"), Form(stream), split_builtin)
    return Answer([event for event, _ in rendered.events], **({"headers": SSE} if stream else {}))


def call(server, api, prompt, stream=False, **options):
    """A first request in any API."""
    if api == "gemini":
        action = "streamGenerateContent?alt=sse" if stream else "generateContent"
        body = {"contents": [{"role": "user", "parts": [{"text": prompt}]}]}
        return server.http.post(f"/v1beta/models/m:{action}", json=body, **options)
    body = {"input": prompt} if api == "responses" else {"messages": [{"role": "user", "content": prompt}]}
    path = "/v1/chat/completions" if api == "chat" else f"/v1/{api}"
    return server.http.post(path, json={"model": "m", "stream": stream, **body}, **options)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def mock_upstream(answer, tls=None):
    """Yields the server, with `url` and the requests `seen`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            seen = Seen(self.path, {name.lower(): value for name, value in self.headers.items()}, body)
            server.seen.append(seen)
            reply = answer(seen)
            self.send_response(reply.status)
            for name, value in {**reply.headers, "transfer-encoding": "chunked"}.items():
                self.send_header(name, value)
            self.end_headers()
            self.close_connection = reply.cut
            try:
                for chunk in reply.chunks:
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
                self.wfile.write(b"" if reply.cut else b"0\r\n\r\n")
            except ConnectionError:
                self.close_connection = True

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url, server.seen = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
