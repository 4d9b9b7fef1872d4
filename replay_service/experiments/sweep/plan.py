"""From recordings to a sweep's trials."""

from collections.abc import Sequence
from itertools import cycle, islice

from replay_service.errors import UserError
from replay_service.experiments.prompts import prompt_of
from replay_service.experiments.recordings import Recordings
from replay_service.experiments.sweep_folder import Planned, SweepSettings
from replay_service.library.entries import Entry


def plan(settings: SweepSettings, recordings: Recordings) -> list[Planned]:
    trials: list[Planned] = []
    for instance, attempts in islice(recordings.attempts.items(), settings.n_tasks):
        if settings.job and instance.splitlines() != [instance]:
            raise UserError(f"the id {instance!r} does not fit on one line of a task list: use --exclude-task")
        for entry in _chosen(settings, list(attempts.values())):
            if settings.job:
                trials.append(Planned(len(trials), instance, None, None, True))
            else:
                has_prompt = prompt_of(recordings.trajectory(instance, entry.attempt)) is not None
                trials.append(Planned(len(trials), instance, entry.attempt, entry.turns, has_prompt))
    return trials


def _chosen(settings: SweepSettings, attempts: Sequence[Entry]) -> Sequence[Entry]:
    return list(islice(cycle(attempts), settings.attempts or (1 if settings.job else len(attempts))))
