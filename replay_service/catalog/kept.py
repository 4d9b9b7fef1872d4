"""The file of `--catalog`, which outlives the service: who may use it, and when it is built anew."""

import fcntl
import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from replay_service.catalog.store import APPLICATION_ID, VERSION, Catalog, delete_files
from replay_service.errors import UserError
from replay_service.identity import digest
from replay_service.settings import Settings

log = logging.getLogger(__name__)

_SHAPING_OPTIONS = ("task_pattern", "ignore", "fresh", "include_errored", "task", "exclude_task")


@contextmanager
def kept_catalog(path: Path, settings: Settings) -> Iterator[None]:
    """Holds the file for this service, and leaves a sound catalog in it, which may be empty."""
    lock_path = Path(f"{path}-lock")
    with ExitStack() as cleanup:
        try:
            if not lock_path.exists() and not _may_be_ours(path):
                raise UserError(f"--catalog {path} is some other file, and is left alone: name a new one")
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o600)
            cleanup.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            left_as = os.read(lock, 100)  # empty unless the last service ended in order
            _prepare(path, settings, left_as)
            os.ftruncate(lock, 0)
        except BlockingIOError:
            raise UserError(f"--catalog {path} is in use by another service: give each its own") from None
        except (OSError, sqlite3.Error) as error:
            raise UserError(f"cannot keep the catalog in {path}: {getattr(error, 'strerror', error)}") from None
        try:
            yield
        finally:
            with suppress(OSError, sqlite3.Error):
                with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as database:
                    database.execute("PRAGMA wal_checkpoint")  # the last connection then deletes the log
                if not Path(f"{path}-wal").exists():
                    os.pwrite(lock, _stamp_of(path), 0)


def _may_be_ours(path: Path) -> bool:
    if not path.exists():
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(72)
    return not header or int.from_bytes(header[68:]) == APPLICATION_ID


def _prepare(path: Path, settings: Settings, left_as: bytes) -> None:
    maker, attempts = _maker(settings), []
    if path.exists() and path.stat().st_size:
        is_touched = bool(left_as) and left_as != _stamp_of(path)
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                Path(f"{path}{suffix}").chmod(0o600)
        try:
            with closing(sqlite3.connect(path)) as database:
                if database.execute("SELECT maker FROM state").fetchall() != [(maker,)]:
                    cause = "it was made with other options, or by another release"
                elif is_touched or (not left_as and database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",)):
                    cause = "it is damaged, or something else has written to it"
                else:
                    return
                attempts = database.execute("SELECT task, attempt, source, answers FROM attempts").fetchall()
        except sqlite3.DatabaseError as error:
            cause = f"it is damaged, and its attempt numbers are lost ({error})"
        log.warning("the catalog %s is built anew: %s", path, cause)
    draft = Path(f"{path}-draft")
    with Catalog(settings, draft) as catalog:
        catalog.inherit(maker, attempts)
    delete_files(path, "-wal", "-shm")
    draft.replace(path)


def _maker(settings: Settings) -> int:
    """A digest of all that decides the catalog's rows, but for the logs."""
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
    return digest([VERSION, digest(code), *(getattr(settings, name) for name in _SHAPING_OPTIONS)])


def _stamp_of(path: Path) -> bytes:
    status = path.stat()
    return b"%d %d" % (status.st_size, status.st_mtime_ns)
