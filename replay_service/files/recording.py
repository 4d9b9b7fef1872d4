"""Our own JSONL: a header, then whole trajectories, or open ones that later lines extend turn by turn.

The readable layout has the same records, as one indented array.
"""

import re
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from replay_service import jsontext
from replay_service.files import migrations, readable
from replay_service.files.atomic import Replaces, write_whole
from replay_service.files.records import LogFile
from replay_service.files.sealing import Sealer
from replay_service.trajectory import Kept, Trajectory, Turn

FORMAT = "replay-service"
VERSION = 3


class Line(Struct, omit_defaults=True, forbid_unknown_fields=True):
    format: Literal["replay-service"] | None = None
    version: int | None = None
    layout: Literal["readable"] | None = None
    id: str | None = None  # ties `turn` lines to the `trajectory` line that opened them
    trajectory: Trajectory | None = None
    turn: Turn | None = None

    def encode(self) -> bytes:
        return jsontext.dumps_struct(self) + b"\n"


_HELD_BYTES = 16 << 20  # of trajectories that wait for later lines. Beyond that they wait on disk
HEADER = Line(format="replay-service", version=VERSION).encode()
_READABLE_HEADER = re.compile(rb'\A\s*\[\s*\{[^}]*"layout"\s*:\s*"readable"')
_ASKED = ("side", "rewrites", "tools", "inputs", "fields")  # a reader wants these before the reply


def write(path: Path, trajectories: Iterable[Trajectory], replaces: Replaces = "idle") -> None:
    """Write `path` whole, or leave it as it was."""
    lines = (Line(trajectory=sealed(trajectory)).encode() for trajectory in trajectories)
    write_whole(path, chain([HEADER], lines), replaces)


def write_readable(path: Path, trajectories: Iterable[Trajectory], replaces: Replaces = "idle") -> None:
    """As `write`. Sessions and scopes are to be numbered within the file."""

    def records() -> Iterator[Any]:
        yield msgspec.to_builtins(Line(format="replay-service", version=VERSION, layout="readable"))
        for trajectory in trajectories:
            fields = msgspec.to_builtins(sealed(trajectory), str_keys=True)
            turns = [{name: turn[name] for name in _ASKED if name in turn} | turn for turn in fields.pop("turns")]
            yield {"trajectory": {**fields, "turns": turns}}

    write_whole(path, readable.dumps(records()), replaces)


def is_readable(file: LogFile) -> bool:
    return _READABLE_HEADER.search(file.head(200)) is not None


def was_numbered(scope: str | None) -> bool:
    """Whether it came from a readable file, and so is no hash of a header."""
    return scope is not None and "@" in scope


def read_with_ids(file: LogFile) -> Iterator[tuple[str | None, Trajectory]]:
    """Each trajectory in the order that it began, with the id under which it can be extended."""
    header = next(file.records(), None)
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise file.error(f"not a {FORMAT} file: its first line is no header")
    waiting: list[tuple[str | None, list[tuple[int, int]]]] = []  # each with the places of its lines in `held`
    open_lines: dict[str | None, list[tuple[int, int]]] = {}
    with tempfile.SpooledTemporaryFile(_HELD_BYTES) as held:
        for line in _readable_lines(file) if header.get("layout") else _lines(file, file.records()):
            if line.trajectory is not None and line.id is None and not waiting:
                yield None, _checked(file, line.trajectory)
                continue
            if line.trajectory is not None:
                open_lines[line.id] = []
                waiting.append((line.id, open_lines[line.id]))
            elif line.turn is None or line.id is None or line.id not in open_lines:
                raise file.error("neither a trajectory, nor a turn of one that an earlier line opened")
            open_lines[line.id].append((held.tell(), held.write(line.encode())))
        file.line = None
        for id_, places in waiting:
            first, *rest = (jsontext.loads_as(_read_at(held, *place), Line) for place in places)
            assert first.trajectory is not None
            turns = (*first.trajectory.turns, *(line.turn for line in rest if line.turn is not None))
            yield id_, _checked(file, replace(first.trajectory, turns=turns))


def read(file: LogFile) -> Iterator[Trajectory]:
    for _, trajectory in read_with_ids(file):
        if all(turn.side for turn in trajectory.turns):  # they only looked like side calls: no task came with them
            turns = tuple(replace(turn, side=turn.unread, rewrites=True) for turn in trajectory.turns)
            trajectory = replace(trajectory, turns=turns)
        yield trajectory


def _lines(file: LogFile, records: Iterable[Any]) -> Iterator[Line]:
    """In today's version, and without the headers. Each header holds for the lines after it."""
    version = VERSION
    for number, record in enumerate(records):
        if isinstance(record, dict) and record.get("format"):
            version = _checked_version(file, record.get("version"))
        try:
            line = jsontext.convert(migrations.from_version_2(record) if version < 3 else record, Line)
        except ValueError as error:
            raise file.error(str(error) if file.line else f"item {number} of the array: {error}") from None
        if not line.format and (record or version == VERSION):
            yield line


def _readable_lines(file: LogFile) -> Iterator[Line]:
    """Sessions and scopes get a suffix, to tell them from those with the same number in another file."""
    records = list(file.records())
    suffix = f"@{jsontext.short_hash(records)}"
    file.line = None
    for number, record in enumerate(records):
        try:
            records[number] = readable.joined(record)
        except ValueError as error:
            raise file.error(f"item {number} of the array: {error}") from None
    for number, line in enumerate(_lines(file, records), 1):
        if run := line.trajectory:
            line.id = (run.session or f"item-{number}") + suffix
            line.trajectory = replace(
                run,
                session=line.id,
                parent_session=run.parent_session and run.parent_session + suffix,
                scope=run.scope and run.scope + suffix,
            )
        yield line


def _read_at(held: IO[bytes], start: int, size: int) -> bytes:
    held.seek(start)
    return held.read(size)


def sealed(trajectory: Trajectory) -> Trajectory:
    sealer, turns = Sealer(), []
    for turn in trajectory.turns:
        turns.append(sealer.sealed(turn))
        sealer.passed(turn)
    return replace(trajectory, turns=tuple(turns))


def _checked_version(file: LogFile, version: Any) -> int:
    if type(version) is not int or version < 1:
        raise file.error(f"the format version is {version!r}, not a whole number from 1")
    if version > VERSION:
        raise file.error(f"format version {version} is newer than this release reads ({VERSION}): upgrade it")
    return version


def _checked(file: LogFile, trajectory: Trajectory) -> Trajectory:
    """A lost line shows as a later turn that keeps more history than there is."""
    known = 0
    for number, turn in enumerate(trajectory.turns):
        size = 0 if turn.rewrites else known
        for entry in turn.inputs:
            if isinstance(entry, Kept) and not entry.start < entry.stop <= known:
                raise file.error(f"turn {number} keeps messages {entry.start} to {entry.stop} of only {known}")
            size += entry.stop - entry.start if isinstance(entry, Kept) else 1
        if not all(0 <= position < size for position in turn.fields):
            raise file.error(f"turn {number} has `fields` for a message that its request lacks")
        known = known if turn.side else size + 1
    sealer = Sealer()
    return replace(trajectory, turns=tuple([sealer.unsealed(turn, n, file) for n, turn in enumerate(trajectory.turns)]))
