"""Reads a request's body, inflated and within its limit."""

import asyncio
import zlib
from collections.abc import Mapping

import zstandard
from starlette.types import Receive

from replay_service.dialects.base import InvalidRequest
from replay_service.server.transport import Transport

_INFLATE_STEP = 1 << 20


class ClientGone(Exception):
    pass


async def read_body(headers: Mapping[str, str], transport: Transport, receive: Receive, limit: int) -> bytes:
    """Reading stops as soon as it is known to pass `limit`."""
    if int(headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "x-gzip", "deflate", "zstd"):
        raise InvalidRequest("the only content encodings read here are gzip, deflate and zstd", 415)
    if encoding == "identity" and (whole := transport.take_whole_body()) is not None:
        if len(whole) > limit:
            raise _too_large(limit)
        return whole
    inflater = None if encoding in ("identity", "zstd") else _Inflater(limit)
    chunks, size, more = [], 0, True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientGone
        chunk, more = message.get("body", b""), message.get("more_body", False)
        size += len(chunk)
        if size > limit:
            raise _too_large(limit)
        chunks.append(await inflater.feed(chunk, more) if inflater else chunk)
    body = b"".join(chunks)
    return await asyncio.to_thread(_from_zstd, body, limit) if encoding == "zstd" else body


def _too_large(limit: int) -> InvalidRequest:
    return InvalidRequest(f"the body is larger than {limit} bytes, the limit that --max-body-bytes sets", 413)


def _from_zstd(data: bytes, limit: int) -> bytes:
    try:
        with zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True) as reader:
            pieces, size = [], 0
            while size <= limit and (piece := reader.read(_INFLATE_STEP)):
                pieces.append(piece)
                size += len(piece)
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
    def __init__(self, limit: int) -> None:
        self._limit = limit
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
            if data := self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail:
                await asyncio.sleep(0)  # other streams' tokens are due meanwhile
        if not more and not self._stream.eof:
            raise InvalidRequest("the compressed body ends early")
        return b"".join(pieces)
