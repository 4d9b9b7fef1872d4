"""Keeps loaded trajectories out of memory, in files of our own that no later edit of the sources can touch."""

import logging
import os
import tempfile
from contextlib import suppress
from typing import IO

from replay_service.errors import UserError

log = logging.getLogger(__name__)


class _SpoolFile:
    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self._in_memory = bytearray()
        self._file: IO[bytes] | None = None
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError:
            log.warning("no temporary folder is writable, so the recordings stay in memory")

    def append(self, data: bytes) -> None:
        if self._file is None:
            self._in_memory += data
        else:
            written = 0
            try:
                while written < len(data):
                    written += os.pwrite(self._file.fileno(), data[written:], self.end - self.start + written)
            except OSError as error:
                folder = tempfile.gettempdir()
                raise UserError(f"cannot keep the recordings in {folder}: {error.strerror}. Set TMPDIR") from None
        self.end += len(data)

    def read(self, offset: int, size: int) -> bytes:
        if self._file is None:
            return bytes(self._in_memory[offset - self.start : offset - self.start + size])
        return os.pread(self._file.fileno(), size, offset - self.start)

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()


class Spool:
    """Bytes at offsets. What a forked worker adds goes to a file of its own."""

    def __init__(self) -> None:
        self._files = [_SpoolFile(0)]
        self._writer = os.getpid()

    def append(self, data: bytes) -> int:
        if self._writer != os.getpid():
            self._files.append(_SpoolFile(self._files[-1].end))
            self._writer = os.getpid()
        offset = self._files[-1].end
        self._files[-1].append(data)
        return offset

    def read(self, offset: int, size: int) -> bytes:
        file = self._files[-1]
        if offset < file.start:
            file = next(file for file in self._files if offset < file.end)
        return file.read(offset, size)

    def close(self) -> None:
        for file in self._files:
            file.close()
