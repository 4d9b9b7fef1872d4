"""Starts or resumes a sweep, level by level."""

import asyncio
import resource
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from replay_service.errors import UserError
from replay_service.experiments.recordings import Recordings, are_those_of, files_sha256, open_library
from replay_service.experiments.report.figures import Report, report_of_sweep
from replay_service.experiments.sweep.jobs import relauncher_named, run_jobs
from replay_service.experiments.sweep.level import LevelRun
from replay_service.experiments.sweep.plan import plan
from replay_service.experiments.sweep.service import sweep_service
from replay_service.experiments.sweep.trials import run_trials
from replay_service.experiments.sweep_folder import LOCKS, Planned, Slot, Sweep, SweepFolder, SweepSettings, Trial
from replay_service.files.documents import make_fresh_folder
from replay_service.library.load import LoadReport
from replay_service.process.guarded import Launcher

_TRIAL_GRACE_SECONDS = 5
_JOB_GRACE_SECONDS = 30  # a harness has containers to take down
_SPARE_DESCRIPTORS = 64


class Progress(Protocol):
    def warn(self, text: str) -> None: ...
    def level_started(self, concurrency: int, kept: Counter[str], total: int) -> None: ...
    def trial_ended(self, trial: Trial, planned: Planned) -> None: ...


@dataclass(frozen=True)
class SweepResult:
    report: Report
    settings: SweepSettings
    was_complete: bool = False  # a resume found nothing to do


def start(settings: SweepSettings, output: Path, progress: Progress, upstream: Mapping[str, str]) -> SweepResult:
    """`upstream` has the service's variables for a real model. They may hold a key, so they are never saved."""
    folder, loaded = SweepFolder(output), LoadReport()
    _check_output(folder, settings)
    with open_library(settings, loaded) as library, _disk_errors(folder):
        recordings = Recordings(library)
        trials = plan(settings, recordings)
        sweep = Sweep(id=secrets.token_hex(4), settings=settings, recordings_sha256=recordings.sha256(), trials=trials)
        sweep.files_sha256 = files_sha256(settings)
        _tell_what_is_left_out(loaded, trials, progress)
        if settings.harness:
            logs, directory = [Path(planned.source or "") for planned in trials], Path(settings.directory)
            for warning in relauncher_named(settings.harness).check(logs, settings.command[1:], directory):
                progress.warn(warning)
        make_fresh_folder(folder.path, LOCKS)
        with folder.locked() as held:
            _check_output(folder, settings)  # another sweep may have come and gone
            sweep.save(folder.settings_file)
            try:
                return _SweepRun(sweep, folder, progress).to_the_end(recordings, held, upstream)
            except UserError:
                if not (folder.path / "levels").exists():  # the service refused an option: free the name again
                    shutil.rmtree(folder.journal, ignore_errors=True)
                    folder.settings_file.unlink()
                raise


def resume(path: Path, progress: Progress, upstream: Mapping[str, str]) -> SweepResult:
    folder = SweepFolder(path)
    sweep = folder.sweep()
    with _disk_errors(folder), folder.locked() as held:
        run = _SweepRun(sweep, folder, progress)
        if not any(map(run.pending, sweep.settings.levels)):
            return SweepResult(run.save_results(), sweep.settings, was_complete=True)
        if not Path(sweep.settings.directory).is_dir():
            raise UserError(f"the sweep's commands ran in {sweep.settings.directory}, which is gone")
        with open_library(sweep.settings, LoadReport()) as library:
            recordings = Recordings(library)
            if not are_those_of(sweep, folder, recordings, progress.warn):
                raise UserError(
                    f"the recordings in {', '.join(sweep.settings.paths)} have changed since the sweep began: "
                    "restore them, or start a new sweep"
                )
            return run.to_the_end(recordings, held, upstream)


class _SweepRun:
    def __init__(self, sweep: Sweep, folder: SweepFolder, progress: Progress) -> None:
        self._sweep, self._folder, self._progress = sweep, folder, progress
        self._finished: dict[Slot, str] = {}
        self._errors: dict[Slot, list[str]] = {}
        for trial in folder.trials(sweep):
            if trial.status == "errored":
                self._errors[Slot(trial.concurrency, trial.number)] = [*trial.earlier_errors, trial.error or ""]
            else:
                self._finished[Slot(trial.concurrency, trial.number)] = trial.status

    def pending(self, concurrency: int) -> list[Planned]:
        return [planned for planned in self._sweep.trials if Slot(concurrency, planned.number) not in self._finished]

    def to_the_end(self, recordings: Recordings, held: int, upstream: Mapping[str, str]) -> SweepResult:
        _allow_descriptors(2 * min(max(self._sweep.settings.levels), len(self._sweep.trials)) + _SPARE_DESCRIPTORS)
        try:
            asyncio.run(self._run_levels(recordings, held, upstream))
        except KeyboardInterrupt:
            self.save_results()
            raise
        return SweepResult(self.save_results(), self._sweep.settings)

    def save_results(self) -> Report:
        report = report_of_sweep(self._folder)
        report.save(self._folder.results_file)
        return report

    async def _run_levels(self, recordings: Recordings, held: int, upstream: Mapping[str, str]) -> None:
        sweep, folder, settings = self._sweep, self._folder, self._sweep.settings
        grace = _JOB_GRACE_SECONDS if settings.job else _TRIAL_GRACE_SECONDS
        launcher = Launcher(Path(settings.directory), settings.timeout, grace, [held])
        async with sweep_service(settings, folder, held, upstream) as service:
            await asyncio.sleep(0)  # a Ctrl-C while the service loaded takes effect here
            for concurrency in settings.levels:
                kept = Counter(status for slot, status in self._finished.items() if slot.concurrency == concurrency)
                self._progress.level_started(concurrency, kept, len(sweep.trials))
                pending = self.pending(concurrency)
                level = LevelRun(concurrency, pending, sweep, folder, recordings, service, launcher, self._finish)
                await (run_jobs(level) if settings.job else run_trials(level))

    def _finish(self, planned: Planned, trial: Trial) -> None:
        trial.earlier_errors = self._errors.get(Slot(trial.concurrency, trial.number), [])
        self._folder.save_trial(planned, trial)
        self._progress.trial_ended(trial, planned)


def _check_output(folder: SweepFolder, settings: SweepSettings) -> None:
    if folder.settings_file.exists():
        raise UserError(f"{folder.path} holds a sweep already: continue it with --resume, or choose another folder")
    for path in settings.paths:
        if folder.path.is_relative_to(Path(path).resolve()):
            raise UserError(f"{folder.path} is inside {path}, where trials' logs would be taken for recordings")


def _tell_what_is_left_out(loaded: LoadReport, trials: list[Planned], progress: Progress) -> None:
    if loaded.skipped or loaded.warnings:
        counts = f"{len(loaded.skipped)} skipped files or rollouts and {len(loaded.warnings)} warnings"
        progress.warn(f"the recordings loaded with {counts}: `replay-service inspect` lists them")
    if without := [planned.instance for planned in trials if not planned.has_prompt]:
        progress.warn(
            f"the log has no prompt for {len(without)} of {len(trials)} trials, such as {without[0]}: "
            "their REPLAY_PROMPT_FILE holds only `# Task: <id>`"
        )


def _allow_descriptors(needed: int) -> None:
    """Only as far as needed, because the trials inherit the limit."""
    limit, allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit != resource.RLIM_INFINITY and limit < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, allowed))
        except (ValueError, OSError):
            raise UserError(f"this concurrency needs {needed} open files, but `ulimit -Hn` is {allowed}") from None


@contextmanager
def _disk_errors(folder: SweepFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot go on in {error.filename or folder.path}: {error.strerror or error}") from None
