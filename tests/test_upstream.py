"""The connection to the upstream: how replies are framed, kept connections, TLS and company proxies."""

import gzip
import select
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
import zlib
from contextlib import contextmanager, suppress

import httpx
import pytest
import zstandard
from support import serving, text_of, turn, user
from upstreams import SSE, Answer, answer_with, mock_upstream

from replay_service.library.load import LoadReport, load
from replay_service.server import upstream as upstream_module

OK = b"HTTP/1.1 200 OK\r\n"
HI = OK + b"Content-Length: 2\r\n\r\nHi"


@contextmanager
def tcp_server(handle, tls=None):
    """`handle` gets each connection, and a function that reads the next request's head from it."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(OSError):
                handle(self.connection, self.read_head)

        def read_head(self):
            return b"".join(iter(lambda: self.rfile.readline().replace(b"\r", b"").lstrip(b"\n"), b"")).decode()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def scripted():
    """A proxy whose upstream sends the next bytes in `replies` for each request, and closes after any but HI."""

    def handle(connection, read_head):
        while read_head():
            peers.append(connection)
            connection.sendall(reply := replies.pop(0))
            if reply != HI:
                return

    replies, peers = [], []
    with tcp_server(handle) as url, serving(upstream=url) as proxy:
        yield proxy.http, replies, peers


@pytest.mark.parametrize(
    "reply",
    [
        OK + b"\r\nHi",
        b"HTTP/1.0 200 OK\r\n\r\nHi",
        b"HTTP/1.1 103 Early Hints\r\nX-Other: 1\r\n\r\n" + HI,
        OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nH\r\n1;x=y\r\ni\r\n0\r\nX-Other: 1\r\n\r\n",
        HI + OK + b"X-Other: 1\r\nContent-Length: 5\r\n\r\nother",
    ],
    ids=["ended by closing", "HTTP/1.0", "after a hint", "with a trailer", "with a second reply behind it"],
)
def test_a_body_arrives_whole_and_alone_however_it_is_framed(scripted, reply):
    client, replies, _ = scripted
    replies[:] = [reply, HI]
    for response in (client.get("/v1/x"), client.get("/v1/x")):
        assert (response.status_code, response.text, "x-other" in response.headers) == (200, "Hi", False)


def test_a_reply_without_a_body_is_not_waited_for(scripted):
    client, replies, _ = scripted
    replies[:] = [OK + b"Content-Length: 9\r\n\r\n", b"HTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n"]
    assert (client.head("/v1/x").status_code, client.get("/v1/x").status_code) == (200, 304)


def test_a_broken_reply_is_never_passed_on_as_whole(scripted):
    client, replies, _ = scripted
    json_head = OK + b"Content-Type: application/json\r\n"
    for reply in (
        b"no HTTP\r\n\r\n",
        OK,
        json_head + b"Content-Length: 9\r\n\r\n{}",
        OK + b"Content-Encoding: gzip\r\n\r\nHi",
    ):
        replies[:] = [reply]
        assert client.get("/v1/x").json()["error"]["code"] == "upstream_failed"
    replies[:] = [OK + b"Content-Length: 9\r\n\r\nHi"]
    with pytest.raises(httpx.RemoteProtocolError):
        client.get("/v1/x")


def test_a_connection_is_kept_and_a_request_that_crosses_its_closing_is_sent_again_once(scripted, monkeypatch):
    client, replies, peers = scripted
    monkeypatch.setattr(upstream_module, "_CROSSING_SECONDS", 60)
    replies[:], peers[:] = [HI, b"", HI, b"", b""], []
    assert [client.get("/v1/x").status_code for _ in range(3)] == [200, 200, 502]
    assert [peers.index(peer) for peer in peers] == [0, 0, 2, 2, 4]
    monkeypatch.setattr(upstream_module, "_CROSSING_SECONDS", -1)  # the upstream may have worked on it by then
    replies[:] = [HI, b"", HI]
    assert ([client.get("/v1/x").status_code for _ in range(2)], replies) == ([200, 502], [HI])


def test_a_stream_that_is_compressed_all_the_same_is_relayed_and_recorded(tmp_path):
    plain, output = b"".join(answer_with(turn("Hi there"), stream=True).chunks), tmp_path / "recording.jsonl"
    forms = {"gzip": gzip.compress(plain), "deflate": zlib.compress(plain)}
    if tuple(map(int, httpx.__version__.split(".")[:2])) >= (0, 28):
        forms["zstd"] = zstandard.compress(plain)
    answers = [Answer([data[:90], data[90:]], headers=SSE | {"content-encoding": name}) for name, data in forms.items()]
    with mock_upstream(lambda _: answers.pop()) as upstream, serving(upstream=upstream.url, output=output) as proxy:
        assert [proxy.chat([user(name)], stream=True).content for name in forms] == [plain] * len(forms)
    assert [run.turns[0].text for run in load([output], LoadReport())] == ["Hi there"] * len(forms)


def test_a_key_with_a_line_break_is_neither_sent_nor_shown(caplog):
    with mock_upstream(None) as upstream, serving(upstream=upstream.url, upstream_api_key="sk-secret\nx: 1") as proxy:
        response = proxy.chat([user("Go")])
    assert (response.status_code, upstream.seen, "secret" in response.text + caplog.text) == (502, [], False)


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """For a server at 127.0.0.1, with a certificate that is the only one that our side trusts."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    make = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(["openssl", *make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    return context


def _tunnel(connection, port):
    with socket.create_connection(("127.0.0.1", port)) as far:
        connection.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        while ready := select.select([connection, far], [], [], 20)[0]:
            if not (data := ready[0].recv(1 << 16)):
                return
            (far if ready[0] is connection else connection).sendall(data)


@pytest.mark.parametrize("proxy_scheme", ["http", "https"])
def test_a_tls_upstream_is_reached_through_a_tunnel_and_each_sees_only_its_own_key(tls, proxy_scheme):
    def handle(connection, read_head):
        heads.append(read_head())
        if len(heads) == 1:
            connection.sendall(b"HTTP/1.1 407 Who are you\r\nContent-Length: 2\r\n\r\nNo")
        else:
            _tunnel(connection, upstream.server_port)

    heads = []
    with (
        mock_upstream(lambda _: answer_with(turn("Hi")), tls) as upstream,
        tcp_server(handle, tls if proxy_scheme == "https" else None) as company,
        serving(upstream=upstream.url, upstream_proxy=company.replace("//", "//me:p%40ss@")) as proxy,
    ):
        refused, *served = (proxy.chat([user("Go")], headers={"authorization": "Bearer k"}) for _ in range(3))
    assert (refused.status_code, "the proxy answered 407" in refused.text) == (502, True)
    assert list(map(text_of, served)) == ["Hi", "Hi"]
    place = f"127.0.0.1:{upstream.server_port}"
    assert heads == [f"CONNECT {place} HTTP/1.1\nhost: {place}\nproxy-authorization: Basic bWU6cEBzcw==\n"] * 2
    seen = [(s.path, s.headers["authorization"], "proxy-authorization" in s.headers) for s in upstream.seen]
    assert seen == [("/v1/chat/completions", "Bearer k", False)] * 2


def test_a_certificate_for_another_host_is_refused_in_a_tunnel(tls):
    def handle(connection, read_head):
        read_head()
        _tunnel(connection, upstream.server_port)

    with (
        mock_upstream(None, tls) as upstream,
        tcp_server(handle) as company,
        serving(upstream=upstream.url.replace("127.0.0.1", "localhost"), upstream_proxy=company) as proxy,
    ):
        response = proxy.chat([user("Go")])
    assert (response.status_code, "CERTIFICATE_VERIFY_FAILED" in response.text, upstream.seen) == (502, True, [])
