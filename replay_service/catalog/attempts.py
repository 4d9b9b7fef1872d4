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
    prefixes = _names_for_shared_ids([run for run, root in zip(recordings, roots, strict=True) if run is root])
    hashed = {root.own_names[0] for root in roots if root.turns and root.own_names[0].startswith("sha1:")}
    for run, root in zip(recordings, roots, strict=True):
        is_session = root.scope is not None and root.scope.startswith("session:")
        run.family = digest(root.scope if is_session else root.id)
        # The hash of a text is a second name for a task with an id, unless it is the only name of another task.
        others = [name for name in (*root.own_names, *run.own_names) if name not in hashed or not run.has_prompts]
        run.shares_id = root.number in prefixes
        run.names = tuple(dict.fromkeys([prefixes.get(root.number, root.own_names[0]), root.own_names[0], *others]))
        run.attempt, run.is_sub_agent = -1 if run.own_attempt is None else run.own_attempt, False
        if root is run and run.turns:
            by_name[run.name].append(run)
    stated = {name: _number_attempts(runs, given.get(digest(name), ())) for name, runs in by_name.items()}
    for run, root in zip(recordings, roots, strict=True):
        if root is not run:
            run.attempt, run.is_sub_agent = root.attempt, True
        elif not run.turns:  # side calls stay with the attempt of their file
            run.attempt = stated.get(run.name, {}).get((run.source, run.attempt), run.attempt)


def _names_for_shared_ids(runs: Sequence[Recording]) -> dict[int, str]:
    """By number, a name for each run whose id other tasks have too, as example 0 of two data sets does."""
    by_id: defaultdict[str, list[Recording]] = defaultdict(list)
    for run in runs:
        if run.turns and not run.own_names[0].startswith("sha1:"):
            by_id[run.own_names[0]].append(run)
    names: dict[int, str] = {}
    for name, same in by_id.items():
        tasks: list[set[int | str]] = []  # runs are of one task if they have its text or its set in common
        for marks in {(run.opening, run.task_set or run.opening) for run in same}:
            joined = set[int | str](marks).union(*(task for task in tasks if not task.isdisjoint(marks)))
            tasks = [joined, *(task for task in tasks if task.isdisjoint(marks))]
        for task in tasks if len(tasks) > 1 and not any(run.has_sure_id for run in same) else ():
            own = [run for run in same if run.opening in task]
            suffix = min(digest(run.task_set or run.opening) % 16**8 for run in own)
            names |= {run.number: f"{name}@{suffix:08x}" for run in own}
    return names


def _number_attempts(runs: Sequence[Recording], given: Collection[int]) -> dict[_Statement, int]:
    """An application's agents each start a recording of their own. Only the same first request starts an attempt.

    A number that a file states holds, unless another file had it first.
    """
    taken = {*given, *(run.own_attempt for run in runs), *(run.kept_attempt for run in runs)}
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
