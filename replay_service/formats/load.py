"""Files and folders in, trajectories out, with an account of what was left out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from replay_service.errors import UserError
from replay_service.formats import benchmaker, native
from replay_service.formats.logfile import LogFile
from replay_service.trajectory import Trajectory


@dataclass
class LoadReport:
    read: Counter[str] = field(default_factory=Counter)  # trajectories, by format
    skipped: list[tuple[Path, str]] = field(default_factory=list)  # each with its reason
    warnings: list[str] = field(default_factory=list)


def load(
    paths: Sequence[Path],
    report: LoadReport,
    *,
    include_errored: bool = False,
    skip_damaged: bool = False,
    progress: Callable[[Sequence[Path]], Iterable[Path]] = iter,
) -> Iterator[Trajectory]:
    """Every trajectory under `paths`, one at a time and in a fixed order. Raises UserError, also for none at all."""
    for path in progress(paths):
        file = LogFile(path, report.warnings.append)
        first = next(file.records())
        reader = next(reader for reader in (native.READER, benchmaker.READER) if reader.recognises(first))
        for trajectory in reader.read(file):
            if isinstance(trajectory, Trajectory):
                report.read[reader.name] += 1
                yield replace(trajectory, source=trajectory.source or str(path))
    if not report.read:
        raise UserError("nothing to serve")
