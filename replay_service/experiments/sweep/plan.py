"""From recordings to a sweep's trials."""

from itertools import cycle, islice

from replay_service.errors import UserError
from replay_service.experiments.prompts import prompt_of
from replay_service.experiments.recordings import Recordings
from replay_service.experiments.sweep_folder import Planned, Sweep


def plan(sweep: Sweep, recordings: Recordings) -> list[Planned]:
    trials: list[Planned] = []
    for instance, attempts in islice(recordings.attempts.items(), sweep.n_tasks):
        if sweep.job and instance.splitlines() != [instance]:
            raise UserError(f"the id {instance!r} does not fit on one line of a task list: use --exclude-task")
        for entry in islice(cycle(attempts.values()), sweep.attempts or len(attempts)):
            trajectory = recordings.trajectory(instance, entry.attempt)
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
                )
            )
    return trials
