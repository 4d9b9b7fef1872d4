"""Which recordings make up one attempt at a task, and the attempts' numbers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import count

from replay_service.catalog.records import Recording
from replay_service.identity import digest

_Statement = tuple[str | None, int]  # a file, and an attempt number that it states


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
    stated = {name: _number_attempts(runs, given.get(digest(name), ())) for name, runs in by_name.items()}
    for run, root in zip(recordings, roots, strict=True):
        if root is not run:
            run.attempt, run.is_sub_agent = root.attempt, True
        elif not run.turns:  # side calls stay with the attempt of their file
            run.attempt = stated.get(run.name, {}).get((run.source, run.attempt), run.attempt)


def _number_attempts(runs: Sequence[Recording], given: Collection[int]) -> dict[_Statement, int]:
    """An application's agents each start a recording of their own. Only the same first request starts an attempt.

    A number that a file states holds, unless another file had it first.
    """
    taken = {*given, *(run.own_attempt for run in runs)}
    free = (number for number in count() if number not in taken)
    started: set[int] = set()
    attempts: defaultdict[str | None, list[int]] = defaultdict(list)  # those that the proxy recorded, by scope
    repeats: Counter[tuple[str | None, int]] = Counter()
    stated: dict[_Statement, int] = {}
    holders: dict[int, _Statement | None] = {}

    def granted(wish: int | None, statement: _Statement | None) -> int:
        return wish if wish is not None and holders.setdefault(wish, statement) == statement else next(free)

    for run in sorted(runs, key=lambda run: run.kept_attempt is None):
        number = run.kept_attempt
        if run.own_attempt is not None:
            if (statement := (run.source, run.own_attempt)) not in stated:
                stated[statement] = granted(run.own_attempt if number is None else number, statement)
            run.attempt = run.kept_attempt = stated[statement]
            continue
        if run.first_request is not None:
            repeat = repeats[run.scope, run.first_request]
            repeats[run.scope, run.first_request] += 1
            if repeat == len(attempts[run.scope]):
                attempts[run.scope].append(next(free) if number is None else number)
            number = attempts[run.scope][repeat] if number is None else number
        run.attempt = run.kept_attempt = granted(number, None)
    for run in runs:
        run.is_sub_agent = run.attempt in started
        started.add(run.attempt)
    return stated


def _root_of(run: Recording, by_session: dict[str, Recording]) -> Recording:
    root, seen = run, {run.number}
    while root.parent_session in by_session:
        root = by_session[root.parent_session]
        if root.number in seen:
            return run
        seen.add(root.number)
    return root
