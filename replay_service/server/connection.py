"""uvicorn's connection, with a limit on headers and with replies for two clients that it would fail.

They are one that offers an upgrade to HTTP/2, and one that speaks HTTP/1.0.
"""

import asyncio
import socket
import struct
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from replay_service.dialects import DIALECTS
from replay_service.server.limits import Limits

HEAD_BYTES = 64 << 10
# A client that is still sending would miss our early answer if we closed at once.
LINGER_SECONDS = 5.0
_CHUNKED = b"transfer-encoding: chunked\r\n"

FITS_UVICORN = all(hasattr(HttpToolsProtocol, name) for name in ("_unset_keepalive_if_required", "send_400_response"))


class _HeadTooLarge(Exception):
    pass


class TolerantConnection(HttpToolsProtocol):
    _in_head = True
    _head_bytes = 0  # of the reads since the last request ended, so at least as many as the head has
    _is_refused = False
    _head_to_repeat = b""

    def __init__(self, limits: Limits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._unset_keepalive_if_required()
        if self._in_head:
            self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if head := self._head_to_repeat:  # the parser took the body for the new protocol
                self._head_to_repeat, self.parser = b"", httptools.HttpRequestParser(self)
                self._head_bytes = 0
                self.data_received(head + data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, _HeadTooLarge):
                self._refuse_head()
            else:
                self.logger.warning("Invalid HTTP request received.")
                self.send_400_response("Invalid HTTP request received.")
        else:
            if self._head_bytes > HEAD_BYTES and self._in_head:
                self._refuse_head()

    def on_headers_complete(self) -> None:
        if self._head_bytes > HEAD_BYTES and len(self.url) + sum(map(len, map(b"".join, self.headers))) > HEAD_BYTES:
            raise _HeadTooLarge
        version = self.parser.get_http_version()
        if self.parser.should_upgrade() and dict(self.headers).get(b"upgrade", b"websocket").lower() != b"websocket":
            start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version.encode())
            headers = (b": ".join(header) for header in self.headers if header[0] != b"upgrade")
            self._head_to_repeat = b"\r\n".join([start, *headers, b"\r\n"])
            return
        self._in_head = False
        if version == "1.0" and (self.cycle is None or self.cycle.response_complete):
            self.transport = cast(asyncio.Transport, _Unchunked(self.transport))
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._head_to_repeat:
            self._in_head, self._head_bytes = True, 0
            super().on_message_complete()

    def _refuse_head(self) -> None:
        message = f"the URL and headers are larger than {HEAD_BYTES} bytes"
        self._limits.note_refusal("headers", message)
        self._is_refused = True
        if self.cycle is None or self.cycle.response_complete:
            body = DIALECTS[0].error(431, "headers_too_large", message)
            self.transport.write(
                b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
                b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
            )
            self.transport.write_eof()
            self.loop.call_later(LINGER_SECONDS, self.transport.abort)
        else:  # pipelined: the replies before it still go out
            self.cycle.keep_alive = False


class _Unchunked:
    """A transport for HTTP/1.0, where a stream ends with its connection. Each write holds a head, or whole chunks."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._is_streaming = self._has_head = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._has_head:
            head, gap, body = data.partition(b"\r\n\r\n")
            self._has_head = bool(gap) and not head.startswith(b"HTTP/1.1 100")
            self._is_streaming = b"\r\n" + _CHUNKED in head + gap
            self._transport.write((head + gap).replace(b"\r\n" + _CHUNKED, b"\r\n") + body)
        elif not self._is_streaming:
            self._transport.write(data)
        else:
            while data:
                digits, _, data = data.partition(b"\r\n")
                size = int(digits, 16)
                self._transport.write(data[:size])
                self._is_streaming, data = size > 0, data[size + 2 :]

    def close(self) -> None:
        """A stream that was cut ends in a reset, or the client would take it for whole."""
        if self._is_streaming:
            self.abort()
        else:
            self._transport.close()

    def abort(self) -> None:
        if not self._transport.is_closing():
            no_linger = struct.pack("ii", 1, 0)
            self._transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        self._transport.abort()
