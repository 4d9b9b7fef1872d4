"""Reloads the logs in a process of its own, so that parsing them never holds up a stream."""

import os
import pickle
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from replay_service.catalog.load import LoadReport
from replay_service.catalog.store import Catalog
from replay_service.catalog.syncing import Sync
from replay_service.errors import UserError
from replay_service.settings import Settings

Order = Literal["reload", "look", "checkpoint"]  # to look is to reload only if some file has changed
_MAIN = "from replay_service.catalog.loader import main; main()"


class Loaded(NamedTuple):
    report: LoadReport
    read: int
    removed: int
    unread: int
    generation: int


class Loader:
    """The parent's end. The process starts with the first order."""

    def __init__(self, settings: Settings, directory: str) -> None:
        self._settings, self._directory = settings, directory
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, order: Order, path: Path) -> Loaded:
        """Blocks. Raises UserError."""
        try:
            process = self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=self._directory,
                start_new_session=True,
            )
            assert process.stdin and process.stdout
            pickle.dump((order, self._settings, path), process.stdin)
            process.stdin.flush()
            answer: Loaded | str = pickle.load(process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
            self.close()
            raise UserError(f"the process that reads the logs has ended ({error})") from None
        if isinstance(answer, str):
            raise UserError(answer)
        return answer

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()


def main() -> None:
    os.nice(5)
    orders: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(orders,), daemon=True).start()
    while True:
        answer: Loaded | str
        try:
            answer = _carry_out(*orders.get())
        except UserError as error:
            answer = str(error)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _listen(orders: "queue.Queue[Any]") -> None:
    """The process ends with its parent, even in mid-change."""
    try:
        with os.fdopen(os.dup(0), "rb") as pipe:
            while True:
                orders.put(pickle.load(pipe))
    finally:
        os._exit(0)


def _carry_out(order: Order, settings: Settings, path: Path) -> Loaded:
    with Catalog(settings, path, exists=True) as catalog:
        sync = Sync(catalog, settings, LoadReport())
        if order == "checkpoint":
            catalog.checkpoint()
        else:
            sync.run(retries=order == "reload")
        return Loaded(sync.report, sync.read, sync.removed, sync.unread, catalog.generation)
