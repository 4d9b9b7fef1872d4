"""Writes a file whole, or leaves it as it was."""

import fcntl
import os
import stat
import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from replay_service.errors import UserError

DRAFT_PREFIX = ".writing-"

# Which file may be in the way: none, one that no recorder holds, or the one that the caller holds as its recorder.
Replaces = Literal["none", "idle", "own"]


def write_whole(path: Path, chunks: Iterable[bytes], replaces: Replaces = "idle") -> None:
    """A file that is replaced keeps its mode, and a symbolic link leads to the new one."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f"{DRAFT_PREFIX}{uuid.uuid4().hex}"
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"cannot write {path}: it is not a regular file")
        with draft.open("xb") as file, ExitStack() as cleanup:
            cleanup.callback(draft.unlink, missing_ok=True)
            if target.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
            if replaces == "none" or (replaces == "idle" and target.exists()):
                old = cleanup.enter_context(target.open("xb+" if replaces == "none" else "rb"))
                fcntl.flock(old, fcntl.LOCK_SH | fcntl.LOCK_NB)
            draft.replace(target)
    except BlockingIOError:
        raise UserError(f"another process is recording to {path}") from None
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
