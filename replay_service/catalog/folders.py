"""The files under the paths that a user named: each real file once, in a fixed order."""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from replay_service.agents import PROFILES
from replay_service.files.atomic import DRAFT_PREFIX
from replay_service.files.records import LogError

UNREADABLE = "unreadable: "
_NEVER_LOGS = (".git", "node_modules", "lost+found", *(name for p in PROFILES for name in p.ignored_folders))
# The names under which rclone, gsutil, browsers and editors, then rsync, then the AWS CLI write a file before its own.
_UNFINISHED = re.compile(
    r".*\.(partial|part|filepart|crdownload|gstmp|tmp)|.*~|\..+\.(jsonl?|traj)\.[^\W_]{6}"
    r"|.+\.(jsonl?|traj)\.(?!\d{8})[0-9a-fA-F]{8}"
)

Skip = Callable[[Path, str], None]


class FoundFile(NamedTuple):
    is_named: bool  # by the user, rather than a folder above it
    stamp: str  # it changes when the file does


def find_files(paths: Sequence[Path], skip: Skip) -> dict[Path, FoundFile]:
    files: dict[Path, FoundFile] = {}
    by_real_name: dict[str, Path] = {}
    folders: set[str] = set()
    for root in paths:
        for path, real_name, status in _walk(root, folders, skip):
            first = by_real_name.setdefault(real_name, path)
            if first is path or path is root:
                files[first] = FoundFile(path is root, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    return files


def _walk(root: Path, seen: set[str], skip: Skip) -> Iterator[tuple[Path, str, os.stat_result]]:
    waiting: list[tuple[Path, str | None]] = [(root, None)]  # with its real name, unless it may be a link
    while waiting:
        path, real_name = waiting.pop()
        try:
            mode = (status := path.stat()).st_mode
            if path is not root and _is_left_out(path.name, stat.S_ISDIR(mode)):
                continue
            real_name = real_name or os.path.realpath(path)
            if stat.S_ISREG(mode) and path is not root and _UNFINISHED.fullmatch(path.name):
                skip(path, "a temporary copy, by its name: name the file itself to have it read")
            elif stat.S_ISREG(mode):
                yield path, real_name, status
            elif not stat.S_ISDIR(mode):
                if path is root:
                    raise LogError(path, None, "is a pipe or a device: save its content to a file first")
                skip(path, "not a regular file")
            elif real_name not in seen:
                seen.add(real_name)
                with os.scandir(path) as entries:
                    names = sorted(((entry.name, entry.is_symlink()) for entry in entries), reverse=True)
                waiting += [(path / name, None if is_link else f"{real_name}/{name}") for name, is_link in names]
        except OSError as error:
            if path is root:
                raise LogError(path, None, f"cannot be read: {error.strerror}") from None
            is_gone = error.errno in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR)  # or a link to nothing: no log is lost
            skip(path, f"{'' if is_gone else f'{UNREADABLE}{path}: '}cannot be read: {error.strerror}")


def _is_left_out(name: str, is_folder: bool) -> bool:
    # A mounted ConfigMap keeps its files in `..data` and `..<date>`, and links to them from the top.
    return name.startswith(DRAFT_PREFIX) or (is_folder and (name in _NEVER_LOGS or name.startswith("..")))
