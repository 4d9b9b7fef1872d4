"""Runs a level as one job of a harness such as Harbor, and saves each trial as its `result.json` appears."""

import asyncio
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from replay_service.agents import trial_of
from replay_service.agents.profile import LoggedTrial
from replay_service.experiments.sweep.level import LevelRun
from replay_service.experiments.sweep_folder import Job, Planned, Trial
from replay_service.files.records import LogError
from replay_service.jsontext import without_surrogates
from replay_service.process.guarded import Ending

_POLL_SECONDS = 0.5
_PASSING_REWARD = 1.0


async def run_jobs(level: LevelRun) -> None:
    """One job, unless a resume finds that tasks lack different numbers of trials: a harness takes one number."""
    by_task: defaultdict[str, list[Planned]] = defaultdict(list)
    for planned in level.pending:
        by_task[planned.instance].append(planned)
    for attempts in sorted({len(trials) for trials in by_task.values()}, reverse=True):
        tasks = {instance: trials for instance, trials in by_task.items() if len(trials) == attempts}
        await _JobRun(level, tasks, attempts).run()


class _JobRun:
    def __init__(self, level: LevelRun, tasks: dict[str, list[Planned]], attempts: int) -> None:
        self._level, self._waiting, self._attempts = level, tasks, attempts
        self._run = level.new_run_id()
        self._folder = level.folder.job_folder(level.concurrency, self._run)
        self._work, self._log = self._folder / "work", self._folder / "job.log"
        self._settled: set[Path] = set()
        self._results: defaultdict[str, list[LoggedTrial]] = defaultdict(list)
        self._unreadable: list[str] = []
        self._over = False

    async def run(self) -> None:
        level, task_list = self._level, self._folder / "tasks.txt"
        self._work.mkdir(parents=True)
        task_list.write_bytes(without_surrogates("".join(f"{task}\n" for task in self._waiting)).encode())
        harness = asyncio.create_task(self._run_harness(task_list))
        try:
            while not (await asyncio.wait([harness], timeout=_POLL_SECONDS))[0]:
                self._find_results(final=False)
                for task in [task for task in self._waiting if len(self._results[task]) >= self._attempts]:
                    await self._finish_task(task, "")
        finally:
            harness.cancel()
            with suppress(asyncio.CancelledError):
                await harness
        ending = harness.result()
        cause = ending.error or f"the harness exited with {ending.exit_code} and left no result.json for this trial"
        for task in list(self._waiting):
            await self._finish_task(task, "; ".join([cause, *self._unreadable[:1]]))
        known = {planned.instance for planned in level.sweep.trials}
        Job(
            concurrency=level.concurrency,
            run=self._run,
            exit_code=ending.exit_code,
            error=ending.error,
            uncounted_results=[task for task, results in self._results.items() for _ in results],
            other_calls=[call for call in await level.service.take_calls(self._run) if call.instance not in known],
        ).save(self._folder / "job.json")

    async def _run_harness(self, task_list: Path) -> Ending:
        level = self._level
        environment = level.service.environment(self._run) | {
            "REPLAY_RUN_ID": self._run,
            "REPLAY_CONCURRENCY": str(level.concurrency),
            "REPLAY_ATTEMPTS": str(self._attempts),
            "REPLAY_TASKS_FILE": str(task_list),
            "REPLAY_JOB_DIR": str(self._work),
        }
        async with level.launcher.run(level.sweep.settings.command, environment, self._log) as ending:
            # Before the harness is stopped: what it writes of the trials that we cut off is no verdict.
            self._find_results(final=True)
            self._over = True
        return ending

    def _find_results(self, final: bool) -> None:
        """While the harness runs, a file may be half written, and a trial that errored may be tried again."""
        if self._over:
            return
        for parent, folders, files in os.walk(self._work):
            folder = Path(parent)
            if folder not in self._settled and "result.json" in files:
                try:
                    result = trial_of(folder / "agent" / "trajectory.json")
                except LogError as error:
                    result = None
                    self._unreadable += [str(error)] if final else []
                if result and result.logs.parent == folder.resolve() and (final or result.reward is not None):
                    self._settled.add(folder)
                    self._results[result.instance_id].append(result)
            # A trial's own files may hold anything, a result.json too.
            is_trial = folder in self._settled or {"agent", "verifier"} <= set(folders)
            folders[:] = [] if is_trial else sorted(folders)

    async def _finish_task(self, task: str, cause_of_missing: str) -> None:
        level, found = self._level, self._results[task]
        calls = await level.service.take_calls(self._run, task)
        for index, planned in enumerate(self._waiting.pop(task)):
            result = found.pop(0) if found else None
            reward, error = None, cause_of_missing
            if result:
                reward, error = result.reward, result.failure or "its result.json holds no single reward"
            trial = Trial(
                concurrency=level.concurrency,
                number=planned.number,
                instance=task,
                attempt=None,
                run=self._run,
                status="errored" if reward is None else "passed" if reward >= _PASSING_REWARD else "failed",
                error=error if reward is None else None,
                reward=reward,
                directory=level.relative(result.logs.parent) if result else None,
                log=level.relative(self._log),
                calls=[] if index else calls,
                calls_shared=self._attempts > 1,
            )
            level.finish(planned, trial)
