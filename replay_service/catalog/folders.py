"""The files under the paths that a user named: each real file once, in a fixed order."""

import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from replay_service.agents import PROFILES
from replay_service.files.atomic import DRAFT_PREFIX
from replay_service.files.records import LogError

_NEVER_LOGS = (".git", "node_modules", *(name for profile in PROFILES for name in profile.ignored_folders))

Skip = Callable[[Path, str], None]


def find_files(paths: Sequence[Path], skip: Skip) -> dict[Path, bool]:
    """Each file, and whether the user named it rather than a folder above it."""
    real_files: dict[Path, Path] = {}
    named: set[Path] = set()
    folders: set[Path] = set()
    for path in paths:
        try:
            mode = path.stat().st_mode
        except OSError as error:
            raise LogError(path, None, f"cannot be read: {error.strerror}") from None
        if stat.S_ISDIR(mode):
            for file in _walk(path, folders, skip):
                real_files.setdefault(file.resolve(), file)
        elif stat.S_ISREG(mode):
            named.add(real_files.setdefault(path.resolve(), path))
        else:
            raise LogError(path, None, "is a pipe or a device: save its content to a file first")
    return {path: path in named for path in real_files.values()}


def _walk(root: Path, seen: set[Path], skip: Skip) -> Iterator[Path]:
    waiting = [root]
    while waiting:
        path = waiting.pop()
        try:
            mode = path.stat().st_mode
            if path is not root and _is_left_out(path.name, stat.S_ISDIR(mode)):
                continue
            if stat.S_ISREG(mode):
                yield path
            elif not stat.S_ISDIR(mode):
                skip(path, "not a regular file")
            elif path.resolve() not in seen:
                seen.add(path.resolve())
                waiting += sorted(path.iterdir(), reverse=True)
        except OSError as error:
            if path is root:
                raise LogError(path, None, f"cannot be read: {error.strerror}") from None
            skip(path, f"cannot be read: {error.strerror}")


def _is_left_out(name: str, is_folder: bool) -> bool:
    # A mounted ConfigMap keeps its files in `..data` and `..<date>`, and links to them from the top.
    return name.startswith(DRAFT_PREFIX) or (is_folder and (name in _NEVER_LOGS or name.startswith("..")))
