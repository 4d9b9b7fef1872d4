"""Each limit, in a process that the kernel holds to a cap."""

import gzip
import json
import resource
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import zstandard
from support import chat_body, history, store, task, wait_until

from replay_service.process.service import running_service

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
A = task("a")
MIB = 1 << 20


def capped(limit, value, *arguments):
    def cap():
        resource.setrlimit(limit, (value, value))

    command = [sys.executable, "-m", "replay_service", *map(str, arguments)]
    return subprocess.run(command, preexec_fn=cap, capture_output=True, text=True, timeout=60)


def test_a_gigabyte_in_one_line_costs_only_its_file(tmp_path):
    store(tmp_path / "good.jsonl", A)
    for name, compress in (("a.jsonl.gz", gzip.compress), ("b.jsonl.zst", zstandard.compress)):
        start = compress(b'{"messages": [{"role": "user", "content": "')
        (tmp_path / name).write_bytes(start + compress(b"x" * MIB) * 1024)
    ended = capped(resource.RLIMIT_DATA, 600 * MIB, "inspect", tmp_path, "--skip-damaged", "--json")
    assert [row["instance_id"] for row in json.loads(ended.stdout)] == ["a"]
    assert ended.stderr.count(":1: one record inflates to more than 256 MiB") == 2


def test_a_journal_that_cannot_be_written_stops_the_start(tmp_path):
    ended = capped(resource.RLIMIT_FSIZE, 0, "serve", "--port=0", "--workers=2", "--journal", tmp_path)
    (line,) = ended.stderr.splitlines()
    assert ended.returncode
    assert line.startswith("error: cannot write to the journal folder")


def test_uploads_headers_and_connections_are_refused_and_the_service_lives_on(tmp_path):
    path = store(tmp_path / "store.jsonl", A)
    with running_service(["serve", path, "--max-in-flight-bytes", str(64 * MIB)]) as service, ExitStack() as held:
        pid, url = service.process.pid, f"{service.url}/v1/chat/completions"

        def connect():
            return held.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(url).port), 20))

        def call(padding):
            return httpx.post(url, json=chat_body(history(A, 0), user="x" * padding), verify=False)

        assert call(2 * MIB).status_code == 200
        data_bytes = int(Path(f"/proc/{pid}/statm").read_text().split()[5]) * resource.getpagesize()
        resource.prlimit(pid, resource.RLIMIT_DATA, (data_bytes + 160 * MIB,) * 2)
        upload = b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (31 * MIB + 1) + bytes(31 * MIB)
        for _ in range(8):
            connect().sendall(upload)
        refused = call(30 * MIB)
        assert (refused.status_code, refused.headers["retry-after"], call(0).status_code) == (503, "1", 200)
        assert service.metric("replay_limits_reached_total", limit="bodies_in_flight") == 7

        endless = connect()
        endless.sendall(b"GET / HTTP/1.1\r\nX-Padding: ")
        for _ in range(200):
            endless.sendall(b"x" * MIB)
        assert endless.recv(12) == b"HTTP/1.1 431"

        resource.prlimit(pid, resource.RLIMIT_NOFILE, (64, 64))
        for _ in range(64):
            connect()
        wait_until(lambda: "out of file descriptors" in service.log())
        held.close()
        wait_until(lambda: len(list(Path(f"/proc/{pid}/fd").iterdir())) < 32)
        assert call(3 * MIB).status_code == 200
        assert service.metric("replay_limits_reached_total", limit="open_files") >= 1
