"""Raw connections: pipelining, idleness and hang-ups."""

import gc
import json
import re
import socket

import pytest
from support import chat_body, history, task, wait_until

from replay_service.server import lifecycle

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
