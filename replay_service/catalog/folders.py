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


def find_files(paths: Sequence[Path], skip: Skip) -> dict[str, FoundFile]:
    """By their paths as text. Making a `Path` of each would be most of what a look at unchanged files costs."""
    files: dict[str, FoundFile] = {}
    by_real_name: dict[str, str] = {}
    folders: set[str] = set()
    for root in map(str, paths):
        for path, real_name, status in _walk(root, folders, skip):
            first = by_real_name.setdefault(real_name, path)
            if first not in files or path == root:
                files[first] = FoundFile(path == root, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    return files


def _walk(root: str, seen: set[str], skip: Skip) -> Iterator[tuple[str, str, os.stat_result]]:
    waiting = [(root, "", True, "")]  # each path, its name, whether it may be a link, and its folder's real name
    while waiting:
        path, name, is_link, real_folder = waiting.pop()
        try:
            mode = (status := os.stat(path)).st_mode  # noqa: PTH116
            if _is_left_out(name, stat.S_ISDIR(mode)):
                continue
            real_name = os.path.realpath(path) if is_link else f"{real_folder}/{name}"
            if stat.S_ISREG(mode) and _UNFINISHED.fullmatch(name):
                skip(Path(path), "a temporary copy, by its name: name the file itself to have it read")
            elif stat.S_ISREG(mode):
                yield path, real_name, status
            elif not stat.S_ISDIR(mode):
                if path == root:
                    raise LogError(Path(path), None, "is a pipe or a device: save its content to a file first")
                skip(Path(path), "not a regular file")
            elif real_name not in seen:
                seen.add(real_name)
                with os.scandir(path) as entries:
                    inside = [(e.path.removeprefix("./"), e.name, e.is_symlink(), real_name) for e in entries]
                waiting += sorted(inside, reverse=True)
        except OSError as error:
            cause = f"cannot be read: {error.strerror}"
            if path == root:
                raise LogError(Path(path), None, cause) from None
            is_gone = error.errno in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR)  # or a link to nothing: no log is lost
            skip(Path(path), cause if is_gone else f"{UNREADABLE}{path}: {cause}")


def _is_left_out(name: str, is_folder: bool) -> bool:
    # A mounted ConfigMap keeps its files in `..data` and `..<date>`, and links to them from the top.
    return name.startswith(DRAFT_PREFIX) or (is_folder and (name in _NEVER_LOGS or name.startswith("..")))
