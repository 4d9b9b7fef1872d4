"""A file's lines as UTF-8, whatever its compression and encoding, and never more of one than memory can bear."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, AnyStr, NamedTuple, cast

import zstandard

from replay_service.files import parquet

SUFFIXES = (".gz", ".zst", ".zstd")
ERRORS = (OSError, EOFError, zlib.error, zstandard.ZstdError, UnicodeError)
RECORD_BYTES = 256 << 20

_BUFFER_BYTES = 1 << 20
_START_BYTES = 64
_READ_BYTES = 1 << 16
_ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or one that is to be skipped
_ZSTD_STEP = 512  # inflates to 16 MiB at most
_ZSTD_WINDOW = 1 << 31  # as `zstd --long=31` needs


class RecordTooLarge(Exception):
    pass


class Unpacked(NamedTuple):
    stream: IO[bytes]
    start: bytes  # its first few bytes
    encoding: str
    record_bytes: int  # the limit for one line, or for one document of several lines
    plain_bytes: int | None  # the file's size, unless it is packed

    def head(self, size: int) -> bytes:
        start = self.stream.read(size)
        return (
            start if self.encoding == "utf-8" and start.isascii() else start.decode(self.encoding, "replace").encode()
        )

    def whole(self) -> bytes | bytearray:
        """All of the content, for a file that is one record."""
        if self.encoding == "utf-8" and self.plain_bytes is not None:
            return self.stream.read(self.plain_bytes + 1)
        data = bytearray()
        for piece in iter(lambda: self.stream.read(_BUFFER_BYTES), b"") if self.encoding == "utf-8" else self.lines():
            if len(data) + len(piece) > self.record_bytes:
                data.clear()  # the exception's traceback would keep it
                raise RecordTooLarge
            data += piece
        return data

    def lines(self) -> Iterator[bytes]:
        """Files joined with `cat` have a BOM at the start of each."""
        if self.encoding.startswith("utf-8"):
            for line in self._bounded(self.stream, b"\n"):
                yield line.removeprefix(codecs.BOM_UTF8)
        else:
            with io.TextIOWrapper(self.stream, self.encoding, "surrogatepass", newline="\n") as text:
                for decoded in self._bounded(text, "\n"):
                    yield decoded.removeprefix("\ufeff").encode(errors="surrogatepass")

    def _bounded(self, stream: IO[AnyStr], newline: AnyStr) -> Iterator[AnyStr]:
        while piece := stream.readline(_BUFFER_BYTES):
            if len(piece) < _BUFFER_BYTES:
                yield piece
                continue
            pieces, size = [piece], len(piece)
            while not piece.endswith(newline) and (piece := stream.readline(_BUFFER_BYTES)):
                pieces.append(piece)
                if (size := size + len(piece)) > self.record_bytes:
                    pieces.clear()  # the exception's traceback would keep them
                    raise RecordTooLarge
            piece = newline[:0].join(pieces)
            del pieces
            yield piece


@contextmanager
def unpacked(path: Path) -> Iterator[Unpacked]:
    """Goes by the content, not the name. A record that is no larger than its file is never too large."""
    with path.open("rb", buffering=_READ_BYTES) as raw:
        size = os.fstat(raw.fileno()).st_size
        record_bytes, start = max(RECORD_BYTES, size), raw.read(4)
        raw.seek(0)
        stream: Any = raw
        if start.startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=raw)
        elif _ZSTD_MAGIC.match(start):
            stream = io.BufferedReader(_Pieces(_from_zstd(raw)))
        elif start == parquet.MAGIC:
            stream = io.BufferedReader(_Pieces(parquet.json_lines(raw, record_bytes)))
        with stream:
            start = stream.peek(_START_BYTES)[:_START_BYTES]
            yield Unpacked(
                cast(IO[bytes], stream),
                start,
                json.detect_encoding(start[:4]),
                record_bytes,
                size if stream is raw else None,
            )


def _from_zstd(raw: IO[bytes]) -> Iterator[bytes]:
    """The library's own reader takes a file that is cut short for a whole one."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
    frame = decompressor.decompressobj()
    while data := (frame.eof and frame.unused_data) or raw.read(_ZSTD_STEP):
        if frame.eof:
            frame = decompressor.decompressobj()
        yield frame.decompress(data)
    if not frame.eof:
        raise EOFError("the compressed data ends early")


class _Pieces(io.RawIOBase):
    """Pieces of bytes as a stream."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
