"""Takes out of trajectories what changes when the same run is recorded again: clocks, random ids and their order."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import count

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.catalog.keys import Keys
from replay_service.identity import History, arguments_of
from replay_service.settings import Settings
from replay_service.trajectory import Ask, Kept, Message, Timing, Trajectory


def tidied(trajectories: Iterable[Trajectory], settings: Settings) -> Iterator[Trajectory]:
    runs = [replace(run, source=None) for run in trajectories]
    # Logs are read in a fixed order already, and that order numbers their attempts.
    logs, proxied = ([run for run in runs if _is_from_proxy(run) == wanted] for wanted in (False, True))
    return without_chance([*logs, *_in_fixed_order(proxied, settings)], settings)


def in_order_made(runs: Iterable[Trajectory], settings: Settings) -> list[Trajectory]:
    """Only runs that began together are sorted.

    A `fresh=` that is added later may make any two requests equal, and then their order says which reply is whose.
    """
    batches: list[list[Trajectory]] = []
    for run in runs:  # not by their times, since a test may set the clock
        if not batches or not _began_together(batches[-1][-1], run):
            batches.append([])
        batches[-1].append(run)
    return [run for batch in batches for run in _in_fixed_order(sorted(batch, key=_start_of), settings)]


def without_chance(runs: Sequence[Trajectory], settings: Settings) -> Iterator[Trajectory]:
    """With no times, and with numbers for random ids."""
    parents = {run.parent_session for run in runs}
    sessions: defaultdict[str, int] = defaultdict(count(1).__next__)
    scopes: defaultdict[str, int] = defaultdict(count(1).__next__)
    for run in runs:
        is_linked = run.session in parents or run.parent_session
        yield replace(
            run,
            turns=run.turns if settings.keep_timing else tuple(replace(turn, timing=None) for turn in run.turns),
            session=str(sessions[run.session]) if run.session and is_linked else None,
            parent_session=run.parent_session and str(sessions[run.parent_session]),
            scope=run.scope and f"{run.scope.partition(':')[0]}:{scopes[run.scope]}",
        )


def _start_of(run: Trajectory) -> float:
    return (run.turns[0].timing or Timing()).started or 0


def _began_together(*runs: Trajectory) -> bool:
    """Whether their first calls overlap."""
    earlier, later = sorted(runs, key=_start_of)
    return _start_of(later) - _start_of(earlier) < ((earlier.turns[0].timing or Timing()).duration or 0)


def _is_from_proxy(run: Trajectory) -> bool:
    return bool(run.turns) and all(turn.ask for turn in run.turns)


def _in_fixed_order(runs: Sequence[Trajectory], settings: Settings) -> list[Trajectory]:
    """By what they ask first. Runs whose order decides what is served form a group, and keep that order."""
    keys = Keys(settings)
    leaders = list(range(len(runs)))  # following these leads to one member of the group

    def group_of(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = leaders[leaders[number]]
            number = leaders[number]
        return number

    first_with: dict[Hashable, int] = {}
    for number, run in enumerate(runs):
        for claim in _claims(run, keys):
            leaders[group_of(number)] = group_of(first_with.setdefault(claim, number))
    ranks: dict[int, tuple[bool, bytes]] = {}
    for number, run in enumerate(runs):
        rank = run.parent_session is not None, _opening_words(run, keys)
        ranks[group_of(number)] = min(rank, ranks.get(group_of(number), rank))
    return [runs[number] for number in sorted(range(len(runs)), key=lambda number: ranks[group_of(number)])]


def _claims(run: Trajectory, keys: Keys) -> Iterator[Hashable]:
    """Its requests, which are dealt in order, and the task whose attempts are numbered in order."""
    first = History.of(run.first_request())
    marker = keys.marker(first, first.opening())
    if (name := run.instance_id or (marker and marker.name)) and not run.parent_session and run.attempt is None:
        yield name
    history: list[Hashable] = []
    for turn in run.turns:
        request = [] if turn.rewrites else list(history)
        for entry in turn.inputs:
            request += history[entry.start : entry.stop] if isinstance(entry, Kept) else [hash(_words(entry, keys))]
        yield run.instance_id, run.attempt, turn.ask and (turn.ask.model, _seed_of(turn.ask)), hash(tuple(request))
        history = history if turn.side else [*request, hash(_words(turn.as_message(), keys))]


def _opening_words(run: Trajectory, keys: Keys) -> bytes:
    """The latest message first: a change to the system prompt then moves no run."""
    messages, ask = [_words(message, keys) for message in reversed(run.first_request())], run.turns[0].ask
    return jsontext.dumps([run.instance_id, run.attempt, messages, run.model, ask and _seed_of(ask)])


def _words(message: Message, keys: Keys) -> tuple[str, ...]:
    return *map(keys.masked, [message.text, *map(arguments_of, message.calls)]), *map(repr, message.attachments)


def _seed_of(ask: Ask) -> str:
    return str(ask.options.get("seed"))
