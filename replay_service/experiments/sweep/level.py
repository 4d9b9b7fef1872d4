"""What the two ways to run a level, by trial and by job, have to work with."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex

from replay_service.experiments.recordings import Recordings
from replay_service.experiments.sweep.service import SweepService
from replay_service.experiments.sweep_folder import Planned, Sweep, SweepFolder, Trial
from replay_service.process.guarded import Launcher
from replay_service.secrets import Secrets


@dataclass(frozen=True)
class LevelRun:
    concurrency: int
    pending: list[Planned]
    sweep: Sweep
    folder: SweepFolder
    recordings: Recordings
    service: SweepService
    launcher: Launcher
    secrets: Secrets
    finish: Callable[[Planned, Trial], None]

    def new_run_id(self) -> str:
        """Fresh for each try, so that the calls of one that was killed never count."""
        return f"{self.sweep.id}-{token_hex(6)}"

    def trials_by_task(self) -> dict[str, list[Planned]]:
        by_task: dict[str, list[Planned]] = {}
        for planned in self.sweep.trials:
            by_task.setdefault(planned.instance, []).append(planned)
        return by_task

    def relative(self, path: Path) -> str:
        return str(path.relative_to(self.folder.path))
