"""What a reader of one log format is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from replay_service.formats.logfile import LogFile
from replay_service.trajectory import Trajectory


@dataclass(frozen=True)
class Errored:
    """A rollout that its harness marks as failed to run."""

    trajectory: Trajectory
    reason: str


@dataclass(frozen=True)
class Reader:
    name: str
    recognises: Callable[[dict[str, Any]], bool]  # given one of the file's first records
    read: Callable[[LogFile], Iterator[Trajectory | Errored]]
    validated: bool = False  # it checks every value's type itself
