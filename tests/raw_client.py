"""A client that shows exactly what has arrived so far."""

import json
import select
import socket
from contextlib import contextmanager

from support import events_of, wait_until


@contextmanager
def raw_request(server, body, receive_buffer=None):
    with socket.socket() as connection:
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect(("127.0.0.1", server.port))
        # A request that came before its connection was accepted would be dated back, by real time.
        wait_until(lambda: connection.getsockname() in [accepted.client for accepted in list(server.connections)])
        content = json.dumps(body).encode()
        connection.sendall(b"POST /chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content))
        yield connection


def arrived(server, connection):
    server.http.get("/healthz")  # by its reply, all earlier writes are done
    return connection.recv(1 << 20) if select.select([connection], [], [], 0)[0] else b""


def words(data):
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events_of(data))
