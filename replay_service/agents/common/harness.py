"""What a sweep needs of a harness: the results that it leaves, and perhaps a way to run a recorded job again."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from replay_service.trajectory import Trajectory

_KEPT_CHARACTERS = 2000

Phase = Literal["start", "agent", "verify"]


@dataclass(frozen=True, kw_only=True)
class TrialResult:
    id: str  # unique within a job
    instance_id: str
    folder: Path
    reward: float | None
    rewards: dict[str, float] = field(default_factory=dict)  # by name
    exception: str | None = None  # there may be a reward too
    failed_phase: Phase | None = None  # in which the exception came
    timed_out: bool = False
    started: float | None = None
    ended: float | None = None
    phases: dict[Phase, tuple[float, float]] = field(default_factory=dict)  # the start and the end of each
    task_checksum: str | None = None
    remote_sandbox: str | None = None  # its provider, if it is known to be on another host
    verifier_output: str | None = None
    logs: Path | None = None  # the folder with the agent's logs
    run: Trajectory | None = None  # where the result holds the log itself


@dataclass(frozen=True, kw_only=True)
class PinnedTrial:
    """A trial to run as a recorded one ran, with a URL of its own."""

    name: str  # of its folder
    recorded_log: Path
    variables: Mapping[str, str]  # the base URLs, by the variables that hold them
    summaries_before: Sequence[int] | None = None  # turns. None: the agent decides, as a real model may take over


@dataclass(frozen=True, kw_only=True)
class Relaunch:
    """What the user asks of a recorded job's new run."""

    directory: Path  # where the harness will run
    arguments: Sequence[str] = ()  # the user's own, for the harness
    passed: Collection[str] = ()  # the variables that the agent inherits, whatever they are
    plays: bool = False  # the player takes the place of the recorded agent


@dataclass(frozen=True, kw_only=True)
class Launch:
    arguments: Sequence[str]
    variables: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Relauncher:
    # Given the recorded logs: warnings. Raises UserError.
    check: Callable[[Relaunch, Sequence[Path]], list[str]]
    # Given the trials, how many run at once, a folder for its input, one for its results, and its environment.
    prepare: Callable[[Relaunch, Sequence[PinnedTrial], int, Path, Path, Mapping[str, str]], Launch]


@dataclass(frozen=True, kw_only=True)
class Harness:
    result_files: tuple[str, ...]  # their names
    results_in: Callable[[Path], list[TrialResult]]  # given such a file. Raises LogError
    result_of_log: Callable[[Path], TrialResult | None] | None = None  # given a log in a trial's folder
    relauncher: Relauncher | None = None


def end_of_file(path: Path) -> str | None:
    """It starts at a whole word: half a key could not be told for one."""
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, path.stat().st_size - _KEPT_CHARACTERS))
            text = file.read(_KEPT_CHARACTERS).decode(errors="replace")
    except OSError:
        return None
    return re.sub(r"\A\S*", "", text) if start else text
