"""Reads a request's body, inflated and within its limits."""

import asyncio
import zlib
from collections.abc import Mapping

import zstandard
from starlette.types import Receive

from replay_service.dialects.base import InvalidRequest
from replay_service.server.limits import Limits
from replay_service.server.transport import Transport

_INFLATE_STEP = 1 << 20
_NEVER_REFUSED_BYTES = 64 << 10  # so that a few huge uploads do not shut every other call out


class ClientGone(Exception):
    pass


class Share:
    """One request's part of the bytes in flight."""

    __slots__ = ("_limits", "size")

    def __init__(self, limits: Limits) -> None:
        self._limits, self.size = limits, 0

    def check_room(self, more: int) -> None:
        most = self._limits.most_in_flight
        if self.size + more > _NEVER_REFUSED_BYTES and self._limits.bytes_in_flight + more > most:
            self.release()  # at once, or all uploads under way would be refused together
            message = f"the request bodies in flight pass {most} bytes, the limit that --max-in-flight-bytes sets"
            raise InvalidRequest(message, 503)

    def grow(self, more: int) -> None:
        self.check_room(more)
        self.size += more
        self._limits.bytes_in_flight += more

    def release(self) -> None:
        self._limits.bytes_in_flight -= self.size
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
    inflater = None if encoding in ("identity", "zstd") else _Inflater(limit, share)
    chunks, size, more = [], 0, True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientGone
        chunk, more = message.get("body", b""), message.get("more_body", False)
        size += len(chunk)
        if size > limit:
            raise _too_large(limit)
        if not inflater:
            share.grow(len(chunk))
        chunks.append(await inflater.feed(chunk, more) if inflater else chunk)
    body = b"".join(chunks)
    del chunks
    return await _from_zstd(body, limit, share) if encoding == "zstd" else body


def _too_large(limit: int) -> InvalidRequest:
    return InvalidRequest(f"the body is larger than {limit} bytes, the limit that --max-body-bytes sets", 413)


async def _from_zstd(data: bytes, limit: int, share: Share) -> bytes:
    share.release()  # it counts as inflated from here on
    try:
        with zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True) as reader:
            pieces, size = [], 0
            while size <= limit and (piece := reader.read(_INFLATE_STEP)):
                pieces.append(piece)
                if (size := size + len(piece)) <= limit:
                    share.grow(len(piece))
                if len(piece) == _INFLATE_STEP:
                    await asyncio.sleep(0)  # other streams' tokens are due meanwhile
    except zstandard.ZstdError as error:
        raise InvalidRequest(f"the body cannot be inflated: {error}") from None
    if size > limit:
        raise _too_large(limit)
    while data:  # the reader does not tell if a frame is cut short. The size is known to be within the limit by now
        frame = zstandard.ZstdDecompressor().decompressobj()
        frame.decompress(data)
        if not frame.eof:
            raise InvalidRequest("the compressed body ends early")
        data = frame.unused_data
    return b"".join(pieces)


class _Inflater:
    def __init__(self, limit: int, share: Share) -> None:
        self._limit, self._share = limit, share
        self._size = 0
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)

    async def feed(self, data: bytes, more: bool) -> bytes:
        pieces = []
        while data:
            if self._stream.eof:  # gzip allows one member after another
                self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                pieces.append(self._stream.decompress(data, _INFLATE_STEP))
            except zlib.error as error:
                raise InvalidRequest(f"the body cannot be inflated: {error}") from None
            self._size += len(pieces[-1])
            if self._size > self._limit:
                raise _too_large(self._limit)
            self._share.grow(len(pieces[-1]))
            if data := self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail:
                await asyncio.sleep(0)  # other streams' tokens are due meanwhile
        if not more and not self._stream.eof:
            raise InvalidRequest("the compressed body ends early")
        return b"".join(pieces)
