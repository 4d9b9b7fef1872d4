"""Where a task's recordings were dealt: which of them each result replayed, and which calls were its own."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from replay_service.agents.common.harness import TrialResult
from replay_service.catalog.keys import fingerprint
from replay_service.catalog.load import LoadReport, load
from replay_service.errors import UserError
from replay_service.experiments.calls import traces_in
from replay_service.experiments.recordings import Recordings
from replay_service.experiments.sweep_folder import Planned
from replay_service.files.journal import JournalCall
from replay_service.trajectory import Trajectory


@dataclass
class Pairing:
    planned: Planned
    result: TrialResult | None = None
    by_reward: bool = False
    calls: list[JournalCall] = field(default_factory=list)
    calls_shared: bool = False
    may_have_no_calls: bool = False  # some trial of those that share their calls made none


def paired(
    trials: Sequence[Planned], results: Sequence[TrialResult], calls: list[JournalCall], recordings: Recordings
) -> list[Pairing]:
    """`trials` are of one task, and no fewer than `results`."""
    pairings = [Pairing(planned) for planned in trials]
    if len({planned.attempt for planned in trials}) > 1:
        _pair_by_replies(pairings, results, recordings)
    else:
        for pairing, result in zip(pairings, results, strict=False):
            pairing.result = result
    _share_out(calls, pairings)
    return pairings


def _pair_by_replies(pairings: list[Pairing], results: Sequence[TrialResult], recordings: Recordings) -> None:
    """The most replies in common decide. Where they cannot, equal rewards go together, so no change is made up."""
    trials = [pairing.planned for pairing in pairings]
    recorded = [_replies(recordings.trajectory(trial.instance, trial.attempt or 0)) for trial in trials]
    runs = list(map(_run_of, results))
    candidates = []
    for number, (result, run) in enumerate(zip(results, runs, strict=True)):
        replayed = _replies(run) if run else []
        for place, replies in enumerate(recorded):
            shared = next((n for n, (a, b) in enumerate(zip_longest(replies, replayed)) if a != b), len(replies) + 1)
            candidates.append((-shared, result.reward != trials[place].recorded_reward, number, place))
    taken: set[int] = set()
    for _, _, number, place in sorted(candidates):
        if number not in taken and pairings[place].result is None:
            taken.add(number)
            pairings[place].result, pairings[place].by_reward = results[number], runs[number] is None


def _run_of(result: TrialResult) -> Trajectory | None:
    if result.run or not result.logs:
        return result.run
    try:
        runs = load([result.logs], LoadReport(), include_errored=True, skip_damaged=True)
        return next((run for run in runs if not run.parent_session), None)
    except UserError:
        return None


def _replies(run: Trajectory) -> list[Hashable]:
    turns = [turn for turn in run.turns if not turn.side]
    return [(fingerprint(turn.as_message()), *(call.arguments for call in turn.calls)) for turn in turns]


def _share_out(calls: list[JournalCall], pairings: list[Pairing]) -> None:
    """The journal names the recording of each call. If that is not enough, the first trial holds all the calls."""
    if len(pairings) == 1:
        pairings[0].calls = calls
        return
    by_attempt: defaultdict[int | None, list[JournalCall]] = defaultdict(list)
    for call in calls:
        by_attempt[call.attempt].append(call)
    attempts = [pairing.planned.attempt for pairing in pairings]
    is_enough = len(set(attempts)) == len(attempts) and by_attempt.keys() <= set(attempts)
    if is_enough and all(len(traces_in(group)) == 1 for group in by_attempt.values()):
        for pairing in pairings:
            pairing.calls = by_attempt[pairing.planned.attempt]
        return
    pairings[0].calls = calls
    callers = max(Counter(call.turn for call in calls).values(), default=0)  # at most: each made the first call
    verdicts = sum(pairing.result is not None and pairing.result.reward is not None for pairing in pairings)
    for pairing in pairings:
        pairing.calls_shared, pairing.may_have_no_calls = bool(calls), 0 < callers < verdicts
