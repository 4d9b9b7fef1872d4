"""Which recordings make up one attempt at a task, and the attempts' numbers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import count

from replay_service.catalog.records import Recording
from replay_service.identity import digest


def link(recordings: Sequence[Recording], given: Mapping[int, Collection[int]]) -> None:
    """Number the attempts of each task, and tie sub-agents to the run that started them.

    `given` has the numbers that each task has ever had, by the digest of its name. None goes to another run.
    """
    by_session = {run.session: run for run in recordings if run.session and run.parent_session}
    by_session |= {run.session: run for run in recordings if run.session and not run.parent_session}
    roots = [_root_of(run, by_session) for run in recordings]
    by_name: defaultdict[str, list[Recording]] = defaultdict(list)
    for run, root in zip(recordings, roots, strict=True):
        is_session = root.scope is not None and root.scope.startswith("session:")
        run.family = digest(root.scope if is_session else root.id)
        run.names = tuple(dict.fromkeys([*root.own_names, *run.own_names]))
        run.attempt, run.is_sub_agent = -1 if run.own_attempt is None else run.own_attempt, False
        if root is run and run.turns:
            by_name[run.name].append(run)
    for name, runs in by_name.items():
        _number_attempts(runs, given.get(digest(name), ()))
    for run, root in zip(recordings, roots, strict=True):
        if root is not run:
            run.attempt, run.is_sub_agent = root.attempt, True


def _number_attempts(runs: Sequence[Recording], given: Collection[int]) -> None:
    """An application's agents each start a recording of their own. Only the same first request starts an attempt."""
    taken = {*given, *(run.own_attempt for run in runs)}
    free = (number for number in count() if number not in taken)
    started: set[int] = set()
    attempts: defaultdict[str | None, list[int]] = defaultdict(list)  # those that the proxy recorded, by scope
    repeats: Counter[tuple[str | None, int]] = Counter()
    for run in sorted(runs, key=lambda run: run.kept_attempt is None):
        number = run.kept_attempt if run.own_attempt is None else run.own_attempt
        if run.own_attempt is None and run.first_request is not None:
            repeat = repeats[run.scope, run.first_request]
            repeats[run.scope, run.first_request] += 1
            if repeat == len(attempts[run.scope]):
                attempts[run.scope].append(next(free) if number is None else number)
            number = attempts[run.scope][repeat] if number is None else number
        run.attempt = run.kept_attempt = next(free) if number is None else number
    for run in runs:
        run.is_sub_agent = run.attempt in started
        started.add(run.attempt)


def _root_of(run: Recording, by_session: dict[str, Recording]) -> Recording:
    root, seen = run, {run.number}
    while root.parent_session in by_session:
        root = by_session[root.parent_session]
        if root.number in seen:
            return run
        seen.add(root.number)
    return root
