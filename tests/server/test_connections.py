"""Raw connections: pipelining, idleness and hang-ups."""

import asyncio
import gc
import gzip
import json
import re
import socket
from http.client import HTTPResponse

import pytest
import zstandard
from support import chat_body, events_of, history, task, wait_until

from replay_service.dialects.base import InvalidRequest
from replay_service.server import lifecycle
from replay_service.server.body import Share, read_body
from replay_service.server.limits import Limits
from replay_service.server.transport import AsgiTransport
from replay_service.settings import Settings

pytestmark = pytest.mark.usefixtures("transport")
A = task("a")


def request(number, headers=b"", version=b"1.1", **fields):
    body = json.dumps(chat_body(history(A, number), **fields)).encode()
    return b"POST /v1/chat/completions HTTP/%b\r\n%bContent-Length: %d\r\n\r\n%b" % (version, headers, len(body), body)


def until_closed(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


@pytest.mark.parametrize("pace", [0, 0.1], ids=["at once", "paced"])
def test_pipelined_requests_are_answered_in_order(serve, pace):
    with socket.create_connection(("127.0.0.1", serve(A, inter_token_time=pace).port), 20) as connection:
        connection.sendall(request(0, stream=True) + request(1) + request(2, b"Connection: close\r\n"))
        assert re.findall(rb"x-replay-turn: (\d)", until_closed(connection)) == [b"0", b"1", b"2"]


def test_a_client_that_waits_for_100_continue_is_served(serve):
    head, _, body = request(0, b"Expect: 100-continue\r\nConnection: close\r\n").partition(b"\r\n\r\n")
    with socket.create_connection(("127.0.0.1", serve(A).port), 20) as connection:
        connection.sendall(head + b"\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(body)
        assert b"a step 0" in until_closed(connection)


def test_a_head_request_gets_no_body(serve):
    with socket.create_connection(("127.0.0.1", serve(A).port), 20) as connection:
        connection.sendall(b"HEAD /nowhere HTTP/1.0\r\n\r\n")
        assert until_closed(connection).endswith(b"\r\n\r\n")


def test_idle_connections_outlast_a_tool_run_but_not_for_ever(serve, monkeypatch, caplog, transport):
    assert lifecycle.KEEP_ALIVE_SECONDS > 90
    monkeypatch.setattr(lifecycle, "KEEP_ALIVE_SECONDS", 0.2)
    server = serve(A, time_to_first_token=500)
    with (
        socket.create_connection(("127.0.0.1", server.port), 20) as answered,
        socket.create_connection(("127.0.0.1", server.port), 20) as unfinished,
    ):
        answered.sendall(request(0))
        unfinished.sendall(request(0)[:-5])
        assert b"a step 0" in until_closed(answered)  # a slow reply is not idleness
        if transport == "asgi":  # uvicorn's own connection waits for the rest of a request for ever
            unfinished.close()
        wait_until(lambda: not server.connections)
    assert caplog.records == []


@pytest.mark.parametrize("pace", [0, 60_000], ids=["answered", "hung up on"])
def test_a_closed_connection_leaves_nothing_for_the_cycle_collector(serve, pace, transport):
    """Full collections are rare, so cycles would pile up, and then hold every stream up."""
    if transport == "asgi":
        pytest.skip("anyio's task groups make cycles, so with this transport collections are not put off")
    server = serve(A, inter_token_time=pace)

    def visit():
        with socket.create_connection(("127.0.0.1", server.port), 20) as connection:
            connection.sendall(request(1, stream=True))
            connection.recv(100)
        wait_until(lambda: not server.connections)

    visit()
    gc.collect()
    gc.disable()
    try:
        for _ in range(50):
            visit()
        assert gc.collect() < 50
    finally:
        gc.enable()


def reply_on(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


def streamed_text(body):
    assert body.endswith(b"data: [DONE]\n\n")
    return "".join(choice["delta"].get("content") or "" for event in events_of(body) for choice in event["choices"])


def test_an_offer_of_http_2_is_declined_and_its_body_read(serve):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    with socket.create_connection(("127.0.0.1", serve(A).port), 20) as connection:
        for number in (0, 1):
            connection.sendall(request(number, offer))
            assert b"a step %d" % number in reply_on(connection)[1]


@pytest.mark.parametrize("pace", [0, 1], ids=["at once", "paced"])
def test_an_http_1_0_client_gets_a_stream_without_chunks(serve, pace):
    with socket.create_connection(("127.0.0.1", serve(A, inter_token_time=pace).port), 20) as connection:
        connection.sendall(request(0, version=b"1.0", stream=True))
        head, _, body = until_closed(connection).partition(b"\r\n\r\n")
    assert (b"chunked" in head, body[:6], streamed_text(body)) == (False, b"data: ", "a step 0")


def test_an_http_1_0_client_sees_a_cut_as_an_error(serve):
    with socket.create_connection(("127.0.0.1", serve(A, fault=("cut=1",)).port), 20) as connection:
        connection.sendall(request(0, version=b"1.0", stream=True))
        with pytest.raises(ConnectionResetError):
            until_closed(connection)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_right_after_its_request_frees_its_stream(serve, stream):
    server = serve(A, time_to_first_token=60_000)
    with socket.create_connection(("127.0.0.1", server.port), 20) as connection:
        connection.sendall(request(0, stream=stream))
        wait_until(lambda: server.metric("replay_active_streams"))
        if stream:
            connection.recv(65536)
    wait_until(lambda: not server.metric("replay_active_streams"))


def test_headers_have_a_limit_that_a_body_does_not_count_towards(serve):
    server = serve(A)
    for size, status in ((60_000, 200), (70_000, 431), (3_000_000, 431)):
        with socket.create_connection(("127.0.0.1", server.port), 20) as connection:
            connection.sendall(request(0, b"X-Padding: %b\r\n" % (b"x" * size), user="x" * 100_000))
            assert reply_on(connection)[0] == status
    assert server.metric("replay_limits_reached_total", limit="headers") == 2


def test_a_stalled_upload_gets_408_and_frees_its_bytes(serve):
    server = serve(A, send_timeout=0.3, max_body_bytes=200_000, max_in_flight_bytes=200_000)
    for framing in (b"Content-Length: 190000\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n2e630\r\n"):
        with socket.create_connection(("127.0.0.1", server.port), 20) as connection:
            connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\n" + framing + b" " * 180_000)
            assert (reply_on(connection)[0], connection.recv(1)) == (408, b"")
    assert server.chat(history(A, 0), user="x" * 100_000).status_code == 200


def test_a_large_upload_that_only_trickles_gets_408():
    def upload(first, each):
        """Then a piece comes each second, and the service waits for three."""
        now, sizes = [0], [first, *[each] * 9]

        async def receive():
            now[0] += 1
            for _ in range(3):  # the loop sees the time
                await asyncio.sleep(0)
            return {"type": "http.request", "body": bytes(sizes.pop(0)), "more_body": bool(sizes)}

        async def read():
            asyncio.get_running_loop().time = lambda: now[0]
            share = Share(Limits(Settings(send_timeout=3), None))
            return await read_body({}, AsgiTransport({}, receive, None, 3), receive, 1 << 20, share)

        try:
            return len(asyncio.run(read()))
        except InvalidRequest as error:
            return error.status

    assert [upload(100_000, 1), upload(100_000, 3000), upload(1, 1)] == [408, 127_000, 10]


@pytest.mark.parametrize(("encoding", "packer"), [("zstd", zstandard), ("gzip", gzip)])
def test_a_body_of_many_frames_is_read_with_pauses_for_other_clients(encoding, packer):
    async def read():
        async def receive():
            return {"type": "http.request", "body": packed}

        share = Share(Limits(Settings(), None))
        transport = AsgiTransport({}, receive, None, 1)
        reading = asyncio.create_task(read_body({"content-encoding": encoding}, transport, receive, 1 << 20, share))
        passes = 0
        while not reading.done():
            passes += 1
            await asyncio.sleep(0)
        return reading.result(), passes

    packed = packer.compress(b"a") + packer.compress(b"") * 10_000 + packer.compress(b"b")
    body, passes = asyncio.run(read())
    assert (body, passes > 20) == (b"ab", True)
