"""Writes a file whole, or leaves it as it was."""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from replay_service.errors import UserError

DRAFT_PREFIX = ".writing-"


def write_whole(path: Path, chunks: Iterable[bytes]) -> None:
    draft = path.parent / f"{DRAFT_PREFIX}{uuid.uuid4().hex}"
    try:
        with draft.open("xb") as file:
            try:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
