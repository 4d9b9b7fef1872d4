"""benchmaker's `replay-trajectories.jsonl`: replies and tool statuses, but no prompts."""

from collections.abc import Hashable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from replay_service.dialects.chat import finish_reason_of
from replay_service.formats.history import made_up_call_id
from replay_service.formats.logfile import LogFile
from replay_service.formats.reader import Packed, Reader
from replay_service.jsontext import arguments_text, loads_as
from replay_service.trajectory import Count, Message, Part, Reasoning, Text, ToolCall, Trajectory, Turn, Usage


class _Call(Struct, gc=False):
    name: str
    id: str | None = None
    arguments: Any = None


class _Result(Struct, gc=False):
    status: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    cache_read: Count | None = None
    cache_write: Count | None = None


class _Turn(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    finish_reason: str | None = None
    usage: _Usage | None = None
    tool_results: list[_Result] | None = None


class _Row(Struct, gc=False):
    turns: list[_Turn]
    key: str | None = None
    instance_id: str | None = None
    model: str | None = None


def _read(file: LogFile) -> Iterator[Trajectory | Packed]:
    source = str(file.path)

    def unpack(data: bytes) -> Trajectory:
        return _trajectory(loads_as(data, _Row), source)

    for row in file.records(_Row):
        if not (row.key or row.instance_id):
            raise file.error("the row has neither `key` nor `instance_id`")
        if file.raw is None or not row.turns:
            yield _trajectory(row, source)
        else:
            yield Packed(_header(row, source), _fingerprints(row), file.raw, unpack)


def _header(row: _Row, source: str) -> Trajectory:
    return Trajectory((), row.instance_id, row.key or row.instance_id, row.model or None, "pi", source=source)


def _trajectory(row: _Row, source: str) -> Trajectory:
    turns: list[Turn] = []
    results: tuple[Message, ...] = ()
    for number, recorded in enumerate(_playable(row.turns)):
        turn, results = _turn(recorded, number, results)
        turns.append(turn)
    return replace(_header(row, source), turns=tuple(turns), trailing=results)


def _fingerprints(row: _Row) -> list[Hashable]:
    """As `trajectory.fingerprint` gives them for the unpacked turns."""
    return [
        tuple([(call.id or made_up_call_id(number, place), call.name) for place, call in enumerate(turn.tool_calls)])
        if turn.tool_calls
        else (turn.content or "").strip()
        for number, turn in enumerate(_playable(row.turns))
    ]


def _playable(turns: list[_Turn]) -> list[_Turn]:
    """pi ends its run at a reply without a tool call, so one in mid-run is a reply that it dropped."""
    acting = [turn for turn in turns[:-1] if turn.tool_calls]
    return acting + turns[-1:] if acting or (turns and turns[-1].tool_calls) else turns


def _turn(turn: _Turn, number: int, inputs: tuple[Message, ...]) -> tuple[Turn, tuple[Message, ...]]:
    """The turn, and the results of its calls."""
    parts: list[Part] = [Reasoning(turn.reasoning)] if turn.reasoning else []
    if turn.content:
        parts.append(Text(turn.content))
    results, statuses, rebuilt = [], turn.tool_results or (), False
    for position, call in enumerate(turn.tool_calls or ()):
        call_id = call.id or made_up_call_id(number, position)
        parts.append(ToolCall(call_id, call.name, arguments_text(call.arguments)))
        status = statuses[position].status if position < len(statuses) else None
        results.append(Message("tool", "", (), call_id, None, status))
        rebuilt = rebuilt or not isinstance(call.arguments, str)
    finish_reason = finish_reason_of(turn.finish_reason, bool(results))
    return Turn(tuple(parts), finish_reason, _usage(turn.usage), inputs, False, False, rebuilt), tuple(results)


def _usage(usage: _Usage | None) -> Usage | None:
    if usage is None or (usage.prompt_tokens is None and usage.completion_tokens is None):
        return None
    read, written = usage.cache_read or 0, usage.cache_write or 0
    return Usage((usage.prompt_tokens or 0) + read + written, usage.completion_tokens or 0, read, written)


READER = Reader(
    "benchmaker", lambda record: "turns" in record and ("key" in record or "instance_id" in record), _read, True
)
