"""From recordings to a sweep's trials."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import cycle, islice, starmap
from pathlib import Path

from replay_service.agents.common.harness import TrialResult
from replay_service.catalog.load import LoadReport
from replay_service.errors import UserError
from replay_service.experiments.prompts import prompt_of
from replay_service.experiments.recordings import Recordings, model_seconds
from replay_service.experiments.sweep.results import recorded_result
from replay_service.experiments.sweep_folder import LeftOut, Planned, Sweep, phase_seconds
from replay_service.settings import Settings

_ERRORED = "errored rollout: "  # how loading names such a log


def plan(sweep: Sweep, recordings: Recordings, results: Sequence[TrialResult]) -> list[Planned]:
    by_session = {result.run.session: result for result in results if result.run and result.run.session}
    trials: list[Planned] = []
    for instance, attempts in islice(recordings.attempts.items(), sweep.n_tasks):
        if sweep.job and instance.splitlines() != [instance]:
            raise UserError(f"the id {instance!r} does not fit on one line of a task list: use --exclude-task")
        if sweep.job and not sweep.harness and any(entry.shares_id for entry in attempts.values()):
            raise UserError(f"{instance} shares its id with another task, and a job has only ids: sweep one data set")
        for entry in islice(cycle(attempts.values()), sweep.attempts or len(attempts)):
            trajectory = recordings.trajectory(instance, entry.attempt)
            result = by_session.get(trajectory.session or "") or recorded_result(trajectory.source)
            trials.append(
                Planned(
                    number=len(trials),
                    instance=instance,
                    attempt=entry.attempt,
                    recorded_turns=entry.turns,
                    has_prompt=sweep.job or prompt_of(trajectory) is not None,
                    recorded_reward=trajectory.reward,
                    recorded_timeout=trajectory.cut_short,
                    source=trajectory.source,
                    recorded_rewards=result.rewards if result else {},
                    recorded_seconds=phase_seconds(result.phases, model_seconds(trajectory)) if result else {},
                    has_times=any(turn.timing and turn.timing.duration is not None for turn in trajectory.turns),
                    task_checksum=result.task_checksum if result else None,
                )
            )
    return trials


def left_out(
    settings: Settings, recordings: Recordings, results: Sequence[TrialResult], loaded: LoadReport
) -> list[LeftOut]:
    """The recorded trials that errored, and that have no recording to replay."""

    def is_among(task: str, globs: Sequence[str]) -> bool:
        return any(task == glob or fnmatchcase(task, glob) for glob in globs)

    keys = [(task, attempt) for task, attempts in recordings.attempts.items() for attempt in attempts]
    runs = starmap(recordings.trajectory, keys)
    replayed = {folder for run in runs if run.source for folder in Path(run.source).resolve().parents}
    found = [
        LeftOut(result.instance_id, result.exception, str(result.folder))
        for result in results
        if result.exception
        and not (settings.include_errored and result.run.turns if result.run else result.folder.resolve() in replayed)
        and (not settings.task or is_among(result.instance_id, settings.task))
        and not is_among(result.instance_id, settings.exclude_task)
    ]
    with_results = {result.folder for result in results}
    return found + [
        LeftOut(None, reason.removeprefix(_ERRORED), str(path))
        for path, reason in loaded.skipped
        if reason.startswith(_ERRORED) and with_results.isdisjoint(path.parents)
    ]
