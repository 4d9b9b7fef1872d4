"""Keeps loaded trajectories out of memory, in a file of our own that no later edit of the sources can touch."""

import logging
import os
import tempfile
from array import array
from typing import IO

from replay_service import jsontext
from replay_service.errors import UserError
from replay_service.trajectory import Trajectory

log = logging.getLogger(__name__)


class Spool:
    def __init__(self) -> None:
        self._ends = array("q", [0])
        self._in_memory: list[bytes] = []
        self._file: IO[bytes] | None = None
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError:
            log.warning("no temporary folder is writable, so the recordings stay in memory")

    def append(self, trajectory: Trajectory) -> None:
        data = jsontext.dumps_struct(trajectory)
        self._ends.append(self._ends[-1] + len(data))
        if self._file is None:
            self._in_memory.append(data)
            return
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            where = tempfile.gettempdir()
            raise UserError(f"cannot keep the recordings in {where}: {error.strerror}. Set TMPDIR") from None

    def size(self, number: int) -> int:
        return self._ends[number + 1] - self._ends[number]

    def read(self, number: int) -> Trajectory:
        if self._file is None:
            return jsontext.loads_as(self._in_memory[number], Trajectory)
        return jsontext.loads_as(os.pread(self._file.fileno(), self.size(number), self._ends[number]), Trajectory)

    def close(self) -> None:
        if self._file:
            self._file.close()
