"""The connection to the upstream: how replies are framed, redirects, TLS and company proxies."""

import gc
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

import aiohttp
import brotli
import httpx
import pytest
import zstandard
from support import serving, text_of, turn, user
from upstreams import SSE, Answer, answer_with, mock_upstream

from replay_service.catalog.load import LoadReport, load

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
        OK + b"Content-Encoding: novel\r\n\r\nHi",
        b"HTTP/1.1 307 Go\r\nLocation: file:///x\r\n\r\n",
        b"HTTP/1.1 307 Go\r\nLocation: http://[\r\n\r\n",
    ):
        replies[:] = [reply]
        error = client.post("/v1/x?key=secret").json()["error"]
        assert (error["code"], "secret" in error["message"]) == ("upstream_failed", False)
    replies[:] = [OK + b"Content-Length: 9\r\n\r\nHi"]
    with pytest.raises(httpx.RemoteProtocolError):
        client.get("/v1/x")


def test_a_call_is_sent_once_and_never_on_a_connection_that_may_be_closing(scripted):
    client, replies, peers = scripted
    replies[:], peers[:] = [HI, b"", HI], []
    assert [client.post("/v1/x").status_code for _ in range(3)] == [200, 502, 200]
    assert len(set(peers)) == len(peers) == 3


@pytest.mark.parametrize(
    ("status", "relayed"), [(299, 299), (300, 300), (499, 499), (599, 599), (600, 502), (999, 502)]
)
def test_an_odd_status_comes_with_its_body(scripted, status, relayed):
    client, replies, _ = scripted
    replies[:] = [b"HTTP/1.1 %d Odd\r\nContent-Length: 2\r\n\r\nHi" % status]
    response = client.post("/v1/x")
    assert (response.status_code, response.text) == (relayed, "Hi")


def test_headers_of_one_connection_stay_on_it():
    hops = {"connection": "X-Hop, x-other", "x-hop": "1", "proxy-connection": "a", "keep-alive": "a", "x-kept": "1"}
    answer = Answer([b"Hi"], headers=hops | {"set-cookie": "a=1"})
    with mock_upstream(lambda _: answer) as upstream, serving(upstream=upstream.url) as proxy:
        for _ in range(2):
            response = proxy.http.send(httpx.Request("POST", f"{proxy.url}/v1/x?a=%2F+b", headers=hops, content=b"1"))
    assert (hops.keys() & response.headers.keys(), upstream.seen[1].path) == ({"x-kept"}, "/v1/x?a=%2F+b")
    assert set(upstream.seen[1].headers) == {"host", "accept-encoding", "content-length", "connection", "x-kept"}


def test_the_connection_is_probed_while_the_model_thinks():
    def answer(_):
        ours = (each for each in gc.get_objects() if type(each) is aiohttp.client_proto.ResponseHandler)
        sockets = [each.transport.get_extra_info("socket") for each in ours if each.transport]
        return Answer(
            [b"%d" % all(each.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) for each in sockets)] * len(sockets)
        )

    with mock_upstream(answer) as upstream, serving(upstream=upstream.url) as proxy:
        assert proxy.http.post("/v1/x").text == "1"


def test_a_redirect_is_followed_and_recorded_and_keys_stay_with_their_origin(tmp_path):
    def redirect(seen):
        place = f"{far.url}{seen.path}&x=1" if seen.path.startswith("/moved") else f"/moved{seen.path}"
        return Answer([], 307, {"location": seen.path if "loop" in seen.path else place})

    output, keys = tmp_path / "recording.jsonl", {"x-api-key": "secret", "x-gateway-auth": "secret"}
    with (
        mock_upstream(lambda _: answer_with(turn("Hi"))) as far,
        mock_upstream(redirect) as near,
        serving(upstream=f"{near.url}?code=secret", upstream_api_key="secret", output=output) as proxy,
    ):
        assert text_of(proxy.chat([user("Go")], headers=keys)) == "Hi"
        assert [seen.headers["authorization"] for seen in near.seen] == ["Bearer secret"] * 2
        assert proxy.http.post("/loop").status_code == 502
    (seen,) = far.seen
    assert (seen.path, seen.body, "secret" in str(seen)) == ("/moved/v1/chat/completions?x=1", near.seen[0].body, False)
    assert [run.turns[0].text for run in load([output], LoadReport())] == ["Hi"]


@pytest.mark.parametrize("exempt", ["", "example.org, 127.0.0.1"])
def test_the_environments_proxy_is_used_unless_the_upstream_is_exempt(tls, monkeypatch, tmp_path, exempt):
    def handle(connection, read_head):
        heads.append(read_head())
        _tunnel(connection, upstream.server_port)

    heads = []
    (tmp_path / "netrc").write_text("default login me password private")
    with mock_upstream(lambda _: answer_with(turn("Hi")), tls) as upstream, tcp_server(handle) as company:
        for name, value in {"HTTPS_PROXY": company, "NO_PROXY": exempt, "NETRC": str(tmp_path / "netrc")}.items():
            monkeypatch.delenv(name.lower(), raising=False)
            monkeypatch.setenv(name, value)
        with serving(upstream=upstream.url) as proxy:
            assert text_of(proxy.chat([user("Go")])) == "Hi"
    assert (len(heads), "authorization" in upstream.seen[0].headers) == (0 if exempt else 1, False)


def test_a_stream_that_is_compressed_all_the_same_is_relayed_and_recorded(tmp_path):
    plain, output = b"".join(answer_with(turn("Hi there"), stream=True).chunks), tmp_path / "recording.jsonl"
    packers = {"gzip": gzip, "deflate": zlib, "zstd": zstandard, "br": brotli}
    forms = {name: packer.compress(plain) for name, packer in packers.items()}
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
    assert [head.split()[:2] for head in heads] == [["CONNECT", place]] * 3
    assert all("Basic bWU6cEBzcw==" in head and "Bearer" not in head for head in heads)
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
