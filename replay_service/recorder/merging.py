"""Adds to a recording the calls that went to the provider while it was being replayed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from replay_service.files.history import with_request
from replay_service.identity import History
from replay_service.trajectory import Message, Tool, Trajectory, Turn


class _WholeCall(NamedTuple):
    """A turn that does not lean on those before it."""

    turn: Turn
    request: list[Message]
    tools: tuple[Tool, ...] | None


def merged(kept: Sequence[Trajectory], fresh: Iterable[Trajectory], replayed: Sequence[Trajectory]) -> list[Trajectory]:
    """`kept`, with the turns of `fresh` that were not served from `replayed`.

    A run that began as a recorded one adds its turns to that one, so it does not become another attempt.
    """
    # The proxy stamps each live turn with its time. A replayed turn has the stamp that it had, or none.
    old_stamps = {None, *(turn.timing for run in replayed for turn in run.turns)}
    runs, added = list(kept), list[Trajectory]()
    sessions: dict[str | None, str | None] = {}  # from a fresh run's to that of the run that it joined
    for run in fresh:
        calls = list(_whole_calls(run))
        live = [call for call in calls if call.turn.timing not in old_stamps]
        served = [call for call in calls if call.turn.timing in old_stamps and not call.turn.side]
        if (number := _served_from(kept, served)) is not None:
            sessions[run.session] = runs[number].session or run.session
            runs[number] = _extended(replace(runs[number], session=sessions[run.session]), live)
        elif live:
            added.append(_extended(replace(run, turns=()), live))
    runs += [replace(run, parent_session=sessions.get(run.parent_session, run.parent_session)) for run in added]
    return runs


def _whole_calls(run: Trajectory) -> Iterator[_WholeCall]:
    tools = None
    for turn, request in run.requests():
        own = tools if turn.tools is None else turn.tools
        yield _WholeCall(turn=turn, request=request, tools=own)
        tools = tools if turn.side else own


def _served_from(runs: Sequence[Trajectory], served: Sequence[_WholeCall]) -> int | None:
    """The run that holds most of these calls, or else most of their replies."""

    def shared(number: int) -> tuple[int, int]:
        same = [
            call.request == request
            for turn, request in runs[number].requests()
            for call in served
            if call.turn.parts == turn.parts
        ]
        return sum(same), len(same)

    best = max(range(len(runs)), key=shared, default=None)
    return best if best is not None and any(shared(best)) else None


def _extended(run: Trajectory, calls: Sequence[_WholeCall]) -> Trajectory:
    if not calls:
        return run
    history = History.of([])
    tools = None
    for call in [call for call in _whole_calls(run) if not call.turn.side][-1:]:
        history, tools = _history_after(call), call.tools
    turns = list(run.turns)
    for call in calls:
        turn = replace(call.turn, tools=call.tools if call.turn.side or call.tools != tools else None)
        turns.append(with_request(turn, History.of(call.request), history))
        if not turn.side:
            history, tools = _history_after(call), call.tools
    return replace(run, turns=tuple(turns), trailing=())


def _history_after(call: _WholeCall) -> History:
    return History.of([*call.request, call.turn.as_message()])
