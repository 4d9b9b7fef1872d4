"""The journal's files: a header, then a line for each call. Every serving process writes its own."""

from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct

from replay_service import jsontext
from replay_service.files.records import LogFile

FORMAT = "replay-service-journal"
VERSION = 3
FILE_PATTERN = "calls-*.jsonl"
HEADER = jsontext.dumps({"format": FORMAT, "version": VERSION}) + b"\n"


class JournalResult(Struct, omit_defaults=True):
    """A result that this call brought back, from a tool call of the turn before."""

    tool: str | None  # None where the command sits in the reply's text
    recorded_status: str | None  # "ok", "error" or "exit N"; None is unknown
    observed_status: str | None
    diverged: bool = False
    command: str | None = None  # in version 1, only where status or output differ
    recorded: str | None = None  # the excerpts only where status or output differ
    observed: str | None = None
    output_changed: bool = False  # by more than what is excused


class JournalDifference(Struct):
    kind: str
    turn: int
    where: str


class JournalCall(Struct, kw_only=True):
    run: str | None
    instance: str
    attempt: int | None  # which recording of the instance
    turn: int
    api: str
    outcome: str  # as in X-Replay-Outcome
    action: str = "continue"  # what was served: the recorded turn, or else "stop", "error" or "forward"
    reason: str | None = None  # the miss's reason, the divergence's kind or the fault's kind
    cause: str | None = None
    recording: str | None = None  # the recording's id
    recorded_turns: int | None = None
    side: bool = False  # a recorded side call, or a sub-agent's turn
    started: float  # Unix time
    ended: float = 0.0
    completed: bool = False  # the whole reply went out
    lag: float = 0.0  # the reply's worst lateness, in seconds
    results: list[JournalResult] = []
    drift: list[str] = []  # as in X-Replay-Drift
    differences: list[JournalDifference] = []  # all but the tool output that earlier calls brought


class JournalLine(Struct, omit_defaults=True):
    format: str | None = None
    version: int | None = None
    call: JournalCall | None = None
    dropped: int | None = None  # calls that are missing here, because the disk was slow or full, or a worker was killed


def busy_mark_of(path: Path) -> Path:
    """An empty file, which is there while the writer has calls that it has not written yet."""
    return path.with_suffix(".busy")


def read(folder: Path, warn: Callable[[str], None]) -> Iterator[JournalCall]:
    """Every call in the folder's files, each file in the order that its calls ended."""
    for path in sorted(folder.glob(FILE_PATTERN)):
        file = LogFile(path, warn)
        if busy_mark_of(path).exists():
            warn(f"{path}: calls are missing from the journal: its writer was killed, or still has calls under way")
        for number, line in enumerate(file.records(JournalLine)):
            if (number == 0 or line.format) and (line.format != FORMAT or line.version is None):
                raise file.error("not a journal file")
            if line.version is not None and line.version > VERSION:
                raise file.error(f"journal version {line.version} is newer than this release reads ({VERSION})")
            if line.dropped:
                file.warn(f"{line.dropped} calls are missing from the journal here")
            if line.call:
                yield line.call
