"""Reads a request's body, inflated and within its limits."""

import asyncio
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import zstandard
from starlette.types import Receive

from replay_service.dialects.base import InvalidRequest
from replay_service.server.limits import Limits
from replay_service.server.transport import Transport

_INFLATE_STEP = 512  # compressed bytes, which inflate to 16 MiB at most
_WORK_BETWEEN_PAUSES = 1 << 20  # in inflated bytes
_WORK_OF_A_STEP = 4 << 10  # even if it gives nothing, as an empty frame does
_LEAST_PROGRESS_BYTES = 4 << 10  # of a large upload, or a trickle would keep its share for ever
_NEVER_REFUSED_BYTES = 64 << 10  # so that a few huge uploads do not shut every other call out


class ClientGone(Exception):
    pass


class Share:
    """One request's part of the bytes in flight."""

    __slots__ = ("limits", "size")

    def __init__(self, limits: Limits) -> None:
        self.limits, self.size = limits, 0

    def check_room(self, more: int) -> None:
        most = self.limits.most_in_flight
        if self.size + more > _NEVER_REFUSED_BYTES and self.limits.bytes_in_flight + more > most:
            self.release()  # at once, or all uploads under way would be refused together
            message = f"the request bodies in flight pass {most} bytes, the limit that --max-in-flight-bytes sets"
            raise InvalidRequest(message, 503)

    def grow(self, more: int) -> None:
        self.check_room(more)
        self.size += more
        self.limits.bytes_in_flight += more

    def release(self) -> None:
        self.limits.bytes_in_flight -= self.size
        self.size = 0


async def read_body(
    headers: Mapping[str, str], transport: Transport, receive: Receive, limit: int, share: Share
) -> bytes:
    """Reading stops as soon as it is known to pass `limit`."""
    if (declared := int(headers.get("content-length", 0))) > limit:
        raise _too_large(limit)
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "x-gzip", "deflate", "zstd"):
        raise InvalidRequest("the only content encodings read here are gzip, deflate and zstd", 415)
    if encoding == "identity" and (whole := transport.take_whole_body()) is not None:
        if len(whole) > limit:
            raise _too_large(limit)
        return whole
    share.check_room(declared)
    inflater = None if encoding == "identity" else _Inflater(encoding, limit, share)
    chunks: list[bytes] = []
    size, more = 0, True
    loop, counted = asyncio.get_running_loop(), 0
    deadline = loop.time() + share.limits.stall_seconds
    while more:
        chunk, more = await _next_chunk(receive, deadline)
        if (size := size + len(chunk)) > limit:
            raise _too_large(limit)
        if inflater:
            chunks += await inflater.feed(chunk, more)
        else:
            share.grow(len(chunk))
            chunks.append(chunk)
        if share.size <= _NEVER_REFUSED_BYTES or size - counted >= _LEAST_PROGRESS_BYTES:
            deadline, counted = loop.time() + share.limits.stall_seconds, size
    return b"".join(chunks)


async def _next_chunk(receive: Receive, deadline: float) -> tuple[bytes, bool]:
    """And whether more is to come."""
    try:
        async with asyncio.timeout_at(deadline):
            message = await receive()
    except TimeoutError:
        raise InvalidRequest("the body stopped arriving for as long as --send-timeout allows", 408) from None
    if message["type"] != "http.request":
        raise ClientGone
    return message.get("body", b""), message.get("more_body", False)


def _too_large(limit: int) -> InvalidRequest:
    return InvalidRequest(f"the body is larger than {limit} bytes, the limit that --max-body-bytes sets", 413)


class _Inflater:
    """Both zstd and gzip allow one frame after another."""

    def __init__(self, encoding: str, limit: int, share: Share) -> None:
        self._limit, self._share = limit, share
        self._new_frame: Callable[[], Any] = (
            zstandard.ZstdDecompressor().decompressobj
            if encoding == "zstd"
            else lambda: zlib.decompressobj(zlib.MAX_WBITS | 32)
        )
        self._frame = self._new_frame()
        self._work = 0

    async def feed(self, data: bytes, more: bool) -> list[bytes]:
        pieces, position = [], 0
        while position < len(data):
            if self._frame.eof:
                self._frame = self._new_frame()
            step = data[position : position + _INFLATE_STEP]
            try:
                piece = self._frame.decompress(step)
            except (zlib.error, zstandard.ZstdError) as error:
                raise InvalidRequest(f"the body cannot be inflated: {error}") from None
            position += len(step) - len(self._frame.unused_data)
            if piece:
                if self._share.size + len(piece) > self._limit:
                    raise _too_large(self._limit)
                self._share.grow(len(piece))
                pieces.append(piece)
            self._work += _WORK_OF_A_STEP + len(piece)
            if self._work >= _WORK_BETWEEN_PAUSES:
                self._work = 0
                await asyncio.sleep(0)  # other streams' tokens are due meanwhile
        if not more and not self._frame.eof:
            raise InvalidRequest("the compressed body ends early")
        return pieces
