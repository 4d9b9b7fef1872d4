"""Adds lines to a file in our format so that neither a kill nor a full disk damages what it holds."""

import errno
import fcntl
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from replay_service import jsontext
from replay_service.errors import UserError
from replay_service.files import recording
from replay_service.files.atomic import write_whole
from replay_service.files.records import LogFile
from replay_service.trajectory import Trajectory


class Appender:
    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.path = path
        self._warn = warn
        self._size = 0  # after our last write
        self._descriptor = _opened_alone(path)
        self.was_readable = False

    def resume(self) -> Iterator[tuple[str | None, Trajectory]]:
        """What the file holds already. Once that has been read whole, a torn tail is mended."""
        try:
            self._leave_readable_layout()
            start = os.pread(self._descriptor, len(recording.HEADER), 0)
            if recording.HEADER.startswith(start) and start != recording.HEADER:
                self._write(recording.HEADER[len(start) :])
                return
            if not start.startswith(b"{"):
                raise UserError(f"{self.path} is not a plain {recording.FORMAT} file: record to a new one")
            yield from recording.read_with_ids(LogFile(self.path, self._warn))
            self._mend_tail()
            self._raise_version(start)
        except OSError as error:
            raise UserError(f"cannot write {self.path}: {error.strerror}") from None

    def append(self, line: recording.Line) -> None:
        """Raises OSError, and then leaves no part of the line behind."""
        self._write(line.encode())

    def close(self) -> None:
        try:
            os.fsync(self._descriptor)
        finally:
            os.close(self._descriptor)

    def _leave_readable_layout(self) -> None:
        """Nothing can be appended to an array, so the file is first rewritten as lines."""
        file = LogFile(self.path, self._warn)
        if os.fstat(self._descriptor).st_size and recording.is_readable(file):
            runs = recording.read_with_ids(file)
            lines = (recording.Line(id=run_id, trajectory=recording.sealed(run)) for run_id, run in runs)
            write_whole(self.path, [recording.HEADER, *(line.encode() for line in lines)], "own")
            old, self._descriptor = self._descriptor, _opened_alone(self.path)
            os.close(old)
            self.was_readable = True

    def _write(self, data: bytes) -> None:
        status = os.fstat(self._descriptor)
        size = status.st_size
        if not status.st_nlink or size < self._size:
            raise OSError(errno.ENOENT, "the file was deleted, replaced or emptied while it was being recorded to")
        try:
            rest = data
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
            self._size = size + len(data)
        except OSError:
            if os.fstat(self._descriptor).st_size != size:
                os.ftruncate(self._descriptor, size)
            raise

    def _raise_version(self, start: bytes) -> None:
        """An older file's lines stay as they are. A header of our own comes before those that we add."""
        if start != recording.HEADER:
            self._write(recording.HEADER)

    def _mend_tail(self) -> None:
        with mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) as content:
            end = len(content)
            while content[end - 1 : end].isspace():
                end -= 1
            start = content.rfind(b"\n", 0, end) + 1
            last, ends_line = content[start:end], content[-1:] == b"\n"
        try:
            jsontext.loads(last)
        except ValueError:
            os.ftruncate(self._descriptor, start)
        else:
            self._write(b"" if ends_line else b"\n")


def _opened_alone(path: Path) -> int:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise UserError(f"another process is recording to {path}") from None
    return descriptor
