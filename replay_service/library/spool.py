"""Keeps loaded trajectories out of memory, in a file of our own that no later edit of the sources can touch."""

import logging
import os
import tempfile
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from replay_service import jsontext
from replay_service.agents.common.reader import Packed
from replay_service.errors import UserError
from replay_service.trajectory import Trajectory

log = logging.getLogger(__name__)


def _unpack(data: bytes) -> Trajectory:
    return jsontext.loads_as(data, Trajectory)


def _no_room(error: OSError) -> UserError:
    return UserError(f"cannot keep the recordings in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR")


class Spool:
    def __init__(self) -> None:
        self._ends = array("q", [0])
        self._unpackers: list[Callable[[bytes], Trajectory]] = []
        self._in_memory: list[bytes] = []
        self._file: IO[bytes] | None = None
        try:
            self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        except OSError:
            log.warning("no temporary folder is writable, so the recordings stay in memory")

    def append(self, item: Trajectory | Packed) -> None:
        data = item.data if isinstance(item, Packed) else jsontext.dumps_struct(item)
        self._unpackers.append(item.unpack if isinstance(item, Packed) else _unpack)
        self._ends.append(self._ends[-1] + len(data))
        if self._file is None:
            self._in_memory.append(data)
            return
        try:
            self._file.write(data)
        except OSError as error:
            raise _no_room(error) from None

    def flush(self) -> None:
        """After the last `append`, and before the first `read`."""
        try:
            if self._file:
                self._file.flush()
        except OSError as error:
            raise _no_room(error) from None

    def size(self, number: int) -> int:
        return self._ends[number + 1] - self._ends[number]

    def read(self, number: int) -> Trajectory:
        if self._file is None:
            return self._unpackers[number](self._in_memory[number])
        return self._unpackers[number](os.pread(self._file.fileno(), self.size(number), self._ends[number]))

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # what it could not write is no longer wanted
                self._file.close()
