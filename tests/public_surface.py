"""Reaches the service as a user does: by its command line and HTTP. It imports nothing from the package."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

COMMAND = [sys.executable, "-m", "replay_service"]


def _environment(variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("REPLAY_")} | variables


def run(*arguments, cwd=None, status=0):
    """The command's output."""
    done = subprocess.run([*COMMAND, *arguments], cwd=cwd, env=_environment({}), capture_output=True, timeout=120)
    assert done.returncode == status, done.stderr.decode()
    return done.stdout


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@contextmanager
def listening(*arguments, stderr=None, **variables):
    """Runs `serve` or `record`. Yields a client of it, which has the `ready` log line and the `process`."""
    command = [*COMMAND, *arguments, "--port", "0", "--log-format", "json"]
    with subprocess.Popen(command, env=_environment(variables), stdout=subprocess.PIPE, stderr=stderr) as process:
        try:
            line = process.stdout.readline()
            assert line, f"{arguments[0]} did not start"
            ready = json.loads(line)
            with httpx.Client(base_url=ready["url"], trust_env=False, timeout=30) as client:
                client.ready, client.process = ready, process
                yield client
        finally:
            process.kill()


def post(client, call):
    """`call` has a `path`, a `body` and perhaps `headers`."""
    headers = {"content-type": "application/json", **call.get("headers", {})}
    return client.post(call["path"], content=json.dumps(call["body"]), headers=headers)


@contextmanager
def upstream(responses):
    """A model that gives these in order, each with `status`, `content_type` and `body`. Yields its URL."""
    waiting = iter(responses)

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            response = next(waiting)
            body = response["body"].encode()
            self.send_response(response["status"])
            self.send_header("content-type", response["content_type"])
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
