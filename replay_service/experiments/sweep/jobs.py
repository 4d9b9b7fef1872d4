"""Runs a level as one job of a harness, and saves each trial as its result appears."""

import asyncio
import re
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from replay_service.agents import PROFILES
from replay_service.agents.common.harness import PinnedTrial, Relaunch, Relauncher, TrialResult, end_of_file
from replay_service.errors import UserError
from replay_service.experiments.sweep.level import LevelRun
from replay_service.experiments.sweep.pairing import Pairing, paired
from replay_service.experiments.sweep.results import ResultFinder, recorded_result
from replay_service.experiments.sweep_folder import NO_MODEL_CALL, PASSING_REWARD, Job, Planned, Sweep, Trial
from replay_service.jsontext import without_surrogates
from replay_service.process.guarded import Ending

_POLL_SECONDS = 0.5
_QUOTED_LINES = 8


def relauncher_named(name: str) -> Relauncher:
    harnesses = {profile.name: profile.harness for profile in PROFILES if profile.harness}
    relauncher = harnesses[name].relauncher
    assert relauncher is not None
    return relauncher


def relaunch_of(sweep: Sweep) -> Relaunch:
    return Relaunch(
        arguments=sweep.command[1:], directory=Path(sweep.directory), passed=sweep.pass_env, plays=sweep.play
    )


async def run_jobs(level: LevelRun) -> None:
    """The user's own harness takes one number of attempts, so it runs once for each number that tasks lack."""
    if level.sweep.harness:
        if level.pending:
            await _PinnedJob(level, relauncher_named(level.sweep.harness)).run()
        return
    by_task: defaultdict[str, list[Planned]] = defaultdict(list)
    for planned in level.pending:
        by_task[planned.instance].append(planned)
    for instance, trials in level.trials_by_task().items():
        if instance in by_task and len({planned.attempt for planned in trials}) > 1:
            by_task[instance] = trials  # dealing starts at the first recording, so a resume needs them all again
    for attempts in sorted({len(trials) for trials in by_task.values()}, reverse=True):
        tasks = {instance: trials for instance, trials in by_task.items() if len(trials) == attempts}
        await _DealtJob(level, tasks, attempts).run()


class _JobRun(ABC):
    def __init__(self, level: LevelRun) -> None:
        self._level = level
        self._run = level.new_run_id()
        self._folder = level.folder.job_folder(level.concurrency, self._run)
        self._work, self._log = self._folder / "work", self._folder / "job.log"
        self._finder = ResultFinder(self._work)
        self._results: list[TrialResult] = []  # that belong to no saved trial yet
        self._pending = {planned.number for planned in level.pending}
        self._over = False

    @abstractmethod
    def _prepare(self, scratch: Path) -> tuple[Sequence[str], Mapping[str, str]]:
        """The harness's command, and its own variables. `scratch` is for input that may hold a secret."""

    @abstractmethod
    async def _finish_trials(self, cause_of_missing: str | None) -> None:
        """Save those whose results are in, and with a cause all the others too."""

    async def run(self) -> None:
        level = self._level
        self._work.mkdir(parents=True)
        harness = asyncio.create_task(self._run_harness())
        try:
            while not (await asyncio.wait([harness], timeout=_POLL_SECONDS))[0]:
                self._results += [] if self._over else self._finder.new_results(final=False)
                await self._finish_trials(None)
        finally:
            harness.cancel()
            with suppress(asyncio.CancelledError):
                await harness
        ending = harness.result()
        cause = ending.error or f"the harness exited with {ending.exit_code} and left no result for this trial"
        if level.sweep.harness and ending.exit_code and not self._finder.has_found_any:
            last_lines = "\n".join((end_of_file(self._log) or "").splitlines()[-_QUOTED_LINES:])
            raise UserError(f"the harness failed before any trial ended. {self._log} ends:\n{last_lines}")
        await self._finish_trials("; ".join([cause, *self._finder.unreadable[:1]]))
        Job(
            concurrency=level.concurrency,
            run=self._run,
            exit_code=ending.exit_code,
            error=ending.error and level.secrets.removed(ending.error),
            uncounted_results=[level.secrets.removed(result.instance_id) for result in self._results],
            other_calls=await level.service.take_calls(self._run),
        ).save(self._folder / "job.json")

    async def _run_harness(self) -> Ending:
        level = self._level
        with tempfile.TemporaryDirectory(prefix="replay-service-") as scratch:
            command, variables = self._prepare(Path(scratch))
            environment = level.service.environment(self._run) | {
                "REPLAY_RUN_ID": self._run,
                "REPLAY_CONCURRENCY": str(level.concurrency),
                **variables,
            }
            async with level.launcher.run(command, environment, self._log) as ending:
                # Before the harness is stopped: what it writes of the trials that we cut off is no verdict.
                self._results += self._finder.new_results(final=True)
                self._over = True
        return ending

    def _save(self, pairing: Pairing, run: str, cause_of_missing: str | None) -> None:
        level, planned, result = self._level, pairing.planned, pairing.result
        trial = Trial(
            concurrency=level.concurrency,
            number=planned.number,
            instance=planned.instance,
            attempt=planned.attempt,
            run=run,
            status="errored",
            error=cause_of_missing,
            log=level.relative(self._log),
            calls=pairing.calls,
            calls_shared=pairing.calls_shared,
            paired_by_reward=pairing.by_reward,
        )
        if result:
            self._results.remove(result)
            trial.reward, trial.exception, trial.timed_out = result.reward, result.exception, result.timed_out
            trial.started, trial.ended, trial.directory = result.started, result.ended, level.relative(result.folder)
            trial.rewards, trial.phases, trial.failed_phase = result.rewards, result.phases, result.failed_phase
            trial.task_checksum, trial.remote_sandbox = result.task_checksum, result.remote_sandbox
            trial.error = result.exception or "its result holds no reward"
            if result.reward is not None:
                trial.status, trial.error = "passed" if result.reward >= PASSING_REWARD else "failed", None
                if pairing.may_have_no_calls:
                    trial.status, trial.reward = "errored", None
                    trial.error = f"this or another trial of its task {NO_MODEL_CALL}"
            recorded = recorded_result(planned.source)
            trial.verifier_output = result.verifier_output
            trial.recorded_verifier_output = recorded.verifier_output if recorded else None
        if planned.number in self._pending:
            level.finish(planned, trial)


class _DealtJob(_JobRun):
    """The user's own command. All its trials have one URL, so the service deals each task's recordings."""

    def __init__(self, level: LevelRun, tasks: dict[str, list[Planned]], attempts: int) -> None:
        super().__init__(level)
        self._waiting, self._attempts = tasks, attempts

    def _prepare(self, scratch: Path) -> tuple[Sequence[str], Mapping[str, str]]:
        task_list = self._folder / "tasks.txt"
        task_list.write_bytes(without_surrogates("".join(f"{task}\n" for task in self._waiting)).encode())
        return self._level.sweep.command, {
            "REPLAY_ATTEMPTS": str(self._attempts),
            "REPLAY_TASKS_FILE": str(task_list),
            "REPLAY_JOB_DIR": str(self._work),
        }

    async def _finish_trials(self, cause_of_missing: str | None) -> None:
        level, by_task = self._level, defaultdict(list)
        for result in self._results:
            by_task[result.instance_id].append(result)
        for task in [task for task in self._waiting if cause_of_missing or len(by_task[task]) >= self._attempts]:
            calls = await level.service.take_calls(self._run, task)
            results = by_task[task][: self._attempts]
            for pairing in paired(self._waiting.pop(task), results, calls, level.recordings):
                self._save(pairing, self._run, cause_of_missing)


class _PinnedJob(_JobRun):
    """The recorded job's own harness. Each trial's URL names its recording, and its folder's name its run id."""

    def __init__(self, level: LevelRun, relauncher: Relauncher) -> None:
        super().__init__(level)
        self._relauncher = relauncher
        self._waiting: dict[str, tuple[Planned, str]] = {}  # with its run id, by the name of its folder
        for planned in level.pending:
            run, task = level.new_run_id(), re.sub(r"[^A-Za-z0-9_-]+", "-", planned.instance.rpartition("/")[2])
            self._waiting[f"{task[:32].strip('_-') or 'task'}__{run[-12:]}"] = planned, run

    def _prepare(self, scratch: Path) -> tuple[Sequence[str], Mapping[str, str]]:
        level, sweep = self._level, self._level.sweep
        trials = [
            PinnedTrial(
                name=name,
                recorded_log=Path(planned.source or ""),
                variables=level.service.base_urls(run, planned.instance, planned.attempt),
                summaries_before=None if sweep.settings.forwards else _summarised_turns(level, planned),
            )
            for name, (planned, run) in self._waiting.items()
        ]
        environment = level.service.environment(self._run)
        launch = self._relauncher.prepare(
            relaunch_of(sweep), trials, level.concurrency, scratch, self._work, environment
        )
        return [sweep.command[0], *launch.arguments, *sweep.command[1:]], launch.variables

    async def _finish_trials(self, cause_of_missing: str | None) -> None:
        results = {result.folder.name: result for result in self._results}
        for name in [name for name in self._waiting if cause_of_missing or name in results]:
            planned, run = self._waiting.pop(name)
            calls = await self._level.service.take_calls(run)
            # An agent in the harness's own process may have taken the job's URL, and not its trial's.
            shared = not calls and self._level.service.holds_calls(self._run, planned.instance)
            self._save(Pairing(planned, results.get(name), calls=calls, calls_shared=shared), run, cause_of_missing)


def _summarised_turns(level: LevelRun, planned: Planned) -> list[int]:
    """Those before which the agent had its whole history summarised."""
    turns, number, last_reply = [], 0, None
    for turn, request in level.recordings.trajectory(planned.instance, planned.attempt or 0).requests():
        if not turn.side:
            number, last_reply = number + 1, turn.as_message()
        elif request[-2:-1] == [last_reply]:
            turns.append(number)
    return turns
