"""Starts or resumes a sweep, level by level."""

import asyncio
import resource
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Protocol

from replay_service.agents.common.harness import Phase
from replay_service.catalog.load import LoadReport
from replay_service.catalog.store import Catalog
from replay_service.errors import UserError
from replay_service.experiments.recordings import Recordings, are_those_of, files_sha256
from replay_service.experiments.report.figures import Report, report_of_sweep
from replay_service.experiments.sweep.host import sampling
from replay_service.experiments.sweep.jobs import relaunch_of, relauncher_named, run_jobs
from replay_service.experiments.sweep.level import LevelRun
from replay_service.experiments.sweep.plan import left_out, plan
from replay_service.experiments.sweep.results import recorded_results
from replay_service.experiments.sweep.service import SweepService, sweep_service
from replay_service.experiments.sweep.trials import run_trials
from replay_service.experiments.sweep.unsaved import as_saved
from replay_service.experiments.sweep_folder import LOCKS, NO_MODEL_CALL, Planned, Slot, Sweep, SweepFolder, Trial
from replay_service.files.documents import make_fresh_folder
from replay_service.pacing.engine_file import EngineSpec
from replay_service.process.environment import withheld
from replay_service.process.guarded import Launcher
from replay_service.secrets import Secrets

_TRIAL_GRACE_SECONDS = 5
_JOB_GRACE_SECONDS = 30  # a harness has containers to take down
_SPARE_DESCRIPTORS = 64
_DESCRIPTORS_PER_TRIAL = 6  # a lifeline, the output and the log, for the agent and for the verifier
_TRIALS_WITHOUT_A_CALL = 3  # once so many have ended, and none has called the service, the sweep stops
_FREE_TEXTS = "error", "earlier_errors", "exception", "agent_output", "verifier_output", "recorded_verifier_output"


class Progress(Protocol):
    def warn(self, text: str) -> None: ...
    def level_started(self, concurrency: int, kept: Counter[str], total: int) -> None: ...
    def trial_ended(self, trial: Trial, planned: Planned) -> None: ...


@dataclass(frozen=True)
class SweepResult:
    report: Report
    was_complete: bool = False  # a resume found nothing to do


class _NobodyCallsError(Exception):
    """The agent does not use the service, and perhaps uses a real model."""


def start(sweep: Sweep, folder: SweepFolder, progress: Progress) -> SweepResult:
    """Adds the recordings' digests and the trials to `sweep`, and runs it."""
    loaded = LoadReport()
    _check_output(folder, sweep)
    sweep.engine = EngineSpec.read(sweep.settings.engine) if sweep.settings.engine else None
    with Catalog.of(sweep.settings, loaded) as catalog, _disk_errors(folder):
        recordings = Recordings(catalog)
        results = recorded_results(sweep.settings.paths)
        sweep.trials = plan(sweep, recordings, results)
        sweep.left_out = left_out(sweep.settings, recordings, results, loaded)
        sweep.recordings_sha256, sweep.files_sha256 = recordings.sha256(), files_sha256(sweep.settings)
        _tell_what_is_left_out(loaded, sweep.trials, progress.warn)
        if sweep.harness:
            logs = [Path(planned.source or "") for planned in sweep.trials]
            for warning in relauncher_named(sweep.harness).check(relaunch_of(sweep), logs):
                progress.warn(warning)
        make_fresh_folder(folder.path, LOCKS)
        with folder.locked() as held:
            _check_output(folder, sweep)  # another sweep may have come and gone
            as_saved(sweep, Secrets.of(sweep.settings)).save(folder.settings_file)
            try:
                return _SweepRun(sweep, folder, progress).to_the_end(recordings, held)
            except UserError:
                if not (folder.path / "levels").exists():  # the service refused an option: free the name again
                    shutil.rmtree(folder.journal, ignore_errors=True)
                    folder.settings_file.unlink()
                raise


def resume(folder: SweepFolder, progress: Progress, restore: Callable[[Sweep], Sweep]) -> SweepResult:
    """`restore` adds what the sweep's file does not hold. It is called only if a trial is left to run."""
    saved = folder.sweep()
    with _disk_errors(folder), folder.locked() as held:
        if sum(run.status != "errored" for run in _last_runs(saved, folder)) == len(saved.trials) * len(saved.levels):
            return SweepResult(_save_results(folder), was_complete=True)
        sweep = restore(saved)
        if not Path(sweep.directory).is_dir():
            raise UserError(f"the sweep's commands ran in {sweep.directory}, which is gone")
        if (engine := sweep.settings.engine) and EngineSpec.read(engine) != sweep.engine:
            raise UserError(f"{engine} has changed since the sweep began: restore it, or start a new sweep")
        with Catalog.of(sweep.settings, LoadReport()) as catalog:
            recordings = Recordings(catalog)
            if not are_those_of(sweep, folder, recordings, progress.warn):
                raise UserError(
                    f"the recordings in {', '.join(map(str, sweep.settings.paths))} have changed since the sweep "
                    "began: restore them, or start a new sweep"
                )
            return _SweepRun(sweep, folder, progress).to_the_end(recordings, held)


class _SweepRun:
    def __init__(self, sweep: Sweep, folder: SweepFolder, progress: Progress) -> None:
        sweep.settings = replace(sweep.settings, api_key=f"sk-replay-{token_hex(16)}")
        self._sweep, self._folder, self._progress = sweep, folder, progress
        self._secrets = Secrets.of(sweep.settings)
        self._finished: dict[Slot, str] = {}
        self._errors: dict[Slot, list[str]] = {}
        self._first_tries = 0  # that have ended
        # Until some trial has made a call, nothing was replayed, and the whole sweep starts again.
        self._was_called = any(trial.calls for trial in folder.trials(sweep))
        for trial in _last_runs(sweep, folder):
            if trial.status == "errored":
                self._errors[Slot(trial.concurrency, trial.number)] = [*trial.earlier_errors, trial.error or ""]
            else:
                self._finished[Slot(trial.concurrency, trial.number)] = trial.status

    def to_the_end(self, recordings: Recordings, held: int) -> SweepResult:
        sweep = self._sweep
        _allow_descriptors(_DESCRIPTORS_PER_TRIAL * min(max(sweep.levels), len(sweep.trials)) + _SPARE_DESCRIPTORS)
        if names := [name for name in withheld(sweep.settings) if name not in sweep.pass_env]:
            self._progress.warn(
                f"these may lead to a real model, so the agent gets them only with --pass-env: {', '.join(names)}"
            )
        try:
            with suppress(_NobodyCallsError):  # the report says so, and what to check
                asyncio.run(self._run_levels(recordings, held))
        except KeyboardInterrupt:
            _save_results(self._folder)
            raise
        return SweepResult(_save_results(self._folder))

    async def _run_levels(self, recordings: Recordings, held: int) -> None:
        sweep, folder, secrets = self._sweep, self._folder, self._secrets
        grace = _JOB_GRACE_SECONDS if sweep.job else _TRIAL_GRACE_SECONDS
        launcher = Launcher(Path(sweep.directory), sweep.timeout, grace, [held], secrets)
        async with sweep_service(sweep, folder, held) as service:
            await asyncio.sleep(0)  # a Ctrl-C while the service loaded takes effect here
            finish = partial(self._finish, service)
            for concurrency in sweep.levels:
                kept = Counter(status for slot, status in self._finished.items() if slot.concurrency == concurrency)
                self._progress.level_started(concurrency, kept, len(sweep.trials))
                pending = [trial for trial in sweep.trials if Slot(concurrency, trial.number) not in self._finished]
                level = LevelRun(concurrency, pending, sweep, folder, recordings, service, launcher, secrets, finish)
                if pending:
                    async with sampling(folder.host_file(concurrency, level.new_run_id()), service.pid):
                        await (run_jobs(level) if sweep.job else run_trials(level))

    def _finish(self, service: SweepService, planned: Planned, trial: Trial) -> None:
        if trial.status != "errored" and not (trial.calls or trial.calls_shared):  # its verdict is not of a replay
            trial.status, trial.reward, trial.rewards = "errored", None, {}
            trial.error = ": ".join(filter(None, [NO_MODEL_CALL, trial.exception]))
        trial.phases = trial.phases or _phases_by_calls(trial)
        errors = self._errors.get(Slot(trial.concurrency, trial.number), [])
        trial.earlier_errors = [] if self._was_called else errors
        for text in _FREE_TEXTS:
            setattr(trial, text, self._secrets.removed_from(getattr(trial, text)))
        trial.rewards = {self._secrets.only_keys.removed(name): value for name, value in trial.rewards.items()}
        (self._folder.save_rerun if errors and self._was_called else self._folder.save_trial)(planned, trial)
        self._progress.trial_ended(trial, planned)
        self._first_tries += not errors  # so a resume gets past tasks that never start
        if self._first_tries >= _TRIALS_WITHOUT_A_CALL and not (self._was_called or service.was_called):
            raise _NobodyCallsError


def _last_runs(sweep: Sweep, folder: SweepFolder) -> Iterator[Trial]:
    for trial in folder.trials(sweep):
        yield [trial, *folder.reruns(trial.concurrency, sweep.trials[trial.number])][-1]


def _phases_by_calls(trial: Trial) -> dict[Phase, tuple[float, float]]:
    """For a harness that names no phases."""
    if not (calls := trial.trace.lifetime()):
        return {}
    return {"agent": calls} if trial.started is None else {"start": (trial.started, calls[0]), "agent": calls}


def _save_results(folder: SweepFolder) -> Report:
    report = report_of_sweep(folder)
    report.save(folder.results_file)
    return report


def _check_output(folder: SweepFolder, sweep: Sweep) -> None:
    if folder.settings_file.exists():
        raise UserError(f"{folder.path} holds a sweep already: continue it with --resume, or choose another folder")
    for path in sweep.settings.paths:
        if folder.path.is_relative_to(path.resolve()):
            raise UserError(f"{folder.path} is inside {path}, where trials' logs would be taken for recordings")


def _tell_what_is_left_out(loaded: LoadReport, trials: list[Planned], warn: Callable[[str], None]) -> None:
    if loaded.skipped or loaded.warnings:
        counts = f"{len(loaded.skipped)} skipped files or rollouts and {len(loaded.warnings)} warnings"
        warn(f"the recordings loaded with {counts}: `replay-service inspect` lists them")
    if without := [planned.instance for planned in trials if not planned.has_prompt]:
        warn(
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
