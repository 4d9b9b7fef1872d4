"""Runs a level trial by trial: the agent, then the verifier."""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from replay_service.agents.common.harness import Phase, end_of_file
from replay_service.experiments.calls import is_miss
from replay_service.experiments.prompts import prompt_of
from replay_service.experiments.sweep.level import LevelRun
from replay_service.experiments.sweep_folder import Planned, Trial
from replay_service.jsontext import without_surrogates
from replay_service.process.environment import without_private_options
from replay_service.process.guarded import Ending


async def run_trials(level: LevelRun) -> None:
    async def work(waiting: Iterator[Planned]) -> None:
        for planned in waiting:
            with ExitStack() as cleanup:
                level.finish(planned, await _run_trial(level, planned, cleanup))

    waiting = iter(level.pending)
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(level.concurrency, len(level.pending))):
                group.create_task(work(waiting))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _run_trial(level: LevelRun, planned: Planned, cleanup: ExitStack) -> Trial:
    assert planned.attempt is not None
    sweep, run = level.sweep, level.new_run_id()
    folder = level.folder.trial_folder(level.concurrency, planned) / run
    work, prompt_file, log = folder / "work", folder / "prompt.txt", folder / "agent.log"
    work.mkdir(parents=True)
    prompt = prompt_of(level.recordings.trajectory(planned.instance, planned.attempt))
    prompt = without_surrogates(prompt or f"# Task: {planned.instance}")
    prompt_file.write_bytes((kept := level.secrets.removed(prompt)).encode())
    if kept != prompt:  # the agent needs the task as it was recorded
        prompt_file = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="replay-service-")), "prompt.txt")
        prompt_file.write_bytes(prompt.encode())
    variables = {
        "REPLAY_INSTANCE_ID": planned.instance,
        "REPLAY_ATTEMPT": str(planned.attempt),
        "REPLAY_RUN_ID": run,
        "REPLAY_CONCURRENCY": str(level.concurrency),
        "REPLAY_PROMPT_FILE": str(prompt_file),
        "REPLAY_TRIAL_DIR": str(work),
    }
    environment = level.service.environment(run, planned.instance, planned.attempt)
    started, verifier = time.time(), Ending()
    async with level.launcher.run(sweep.command, environment | variables, log) as agent:
        agent_ended = time.time()
        if sweep.verify and not agent.error:
            # The verifier keeps the user's own model variables: a judge's calls are in no recording.
            own = without_private_options() | variables
            async with level.launcher.run(sweep.verify, own, folder / "verify.log") as verifier:
                pass
        ended = time.time()
    calls = await level.service.take_calls(run)
    error = agent.error or (verifier.error and f"the verifier {verifier.error}")
    passed = verifier.exit_code == 0 if sweep.verify else agent.exit_code == 0 and not any(map(is_miss, calls))
    called = min(calls[0].started, agent_ended) if calls else agent_ended
    phases: dict[Phase, tuple[float, float]] = {"start": (started, called)}
    if calls:
        phases["agent"] = called, agent_ended
    if sweep.verify and not agent.error:
        phases["verify"] = agent_ended, ended
    return Trial(
        concurrency=level.concurrency,
        number=planned.number,
        instance=planned.instance,
        attempt=planned.attempt,
        run=run,
        status="errored" if error else "passed" if passed else "failed",
        error=error,
        exit_code=agent.exit_code,
        verify_exit_code=verifier.exit_code,
        started=started,
        ended=ended,
        phases=phases,
        failed_phase=_failed_phase(agent, verifier, bool(calls)),
        timed_out=agent.timed_out and bool(calls),
        directory=level.relative(work),
        log=level.relative(log),
        calls=calls,
        agent_output=end_of_file(log) if agent.exit_code != 0 else None,
        verifier_output=end_of_file(folder / "verify.log") if sweep.verify and not passed else None,
    )


def _failed_phase(agent: Ending, verifier: Ending, has_called: bool) -> Phase | None:
    """A verifier that exits with an error has done its job, unless a signal ended it."""
    if agent.error or (agent.exit_code and not has_called):
        return "agent" if has_called else "start"
    return "verify" if verifier.error or (verifier.exit_code or 0) < 0 else None
