"""benchmaker's `replay-trajectories.jsonl`: replies and tool statuses, but no prompts."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from replay_service.agents.common.reader import Reader
from replay_service.agents.harbor.jobs import harbor_trial
from replay_service.agents.profile import (
    EXIT_CODE,
    LoggedTrial,
    Profile,
    ToolStatus,
)
from replay_service.dialects.chat import finish_reason_of
from replay_service.files.history import made_up_call_id
from replay_service.files.records import LogFile
from replay_service.jsontext import arguments_text
from replay_service.trajectory import Count, Message, Part, Reasoning, Text, ToolCall, Trajectory, Turn, Usage

_BRIDGE_CODE = re.compile(rf"returncode:\s*{EXIT_CODE}")


class _StoredCall(Struct, gc=False):
    name: str
    id: str | None = None
    arguments: Any = None


class _StoredResult(Struct, gc=False):
    status: int | None = None


class _StoredUsage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    cache_read: Count | None = None
    cache_write: Count | None = None


class _StoredTurn(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_StoredCall] | None = None
    finish_reason: str | None = None
    usage: _StoredUsage | None = None
    tool_results: list[_StoredResult] | None = None


class _StoredRow(Struct, gc=False):
    turns: list[_StoredTurn]
    key: str | None = None
    instance_id: str | None = None
    model: str | None = None


def _read(file: LogFile) -> Iterator[Trajectory]:
    for row in file.records(_StoredRow):
        if not (key := row.key or row.instance_id):
            raise file.error("the row has neither `key` nor `instance_id`")
        turns: list[Turn] = []
        results: tuple[Message, ...] = ()
        for number, recorded in enumerate(_playable(row.turns)):
            turn, results = _turn(recorded, number, results)
            turns.append(turn)
        yield Trajectory(tuple(turns), row.instance_id, key, row.model or None, "pi", trailing=results)


def _playable(turns: list[_StoredTurn]) -> list[_StoredTurn]:
    """pi ends its run at a reply without a tool call, so one in mid-run is a reply that it dropped."""
    acting = [turn for turn in turns[:-1] if turn.tool_calls]
    return acting + turns[-1:] if acting or (turns and turns[-1].tool_calls) else turns


def _turn(turn: _StoredTurn, number: int, inputs: tuple[Message, ...]) -> tuple[Turn, tuple[Message, ...]]:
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


def _usage(usage: _StoredUsage | None) -> Usage | None:
    if usage is None or (usage.prompt_tokens is None and usage.completion_tokens is None):
        return None
    read, written = usage.cache_read or 0, usage.cache_write or 0
    return Usage((usage.prompt_tokens or 0) + read + written, usage.completion_tokens or 0, read, written)


def _trial_of(log: Path) -> LoggedTrial | None:
    """`<id>__<suffix>/agent/pi-*.log`, with or without Harbor's `result.json`."""
    is_its_log = log.name.startswith("pi-") and ".log" in log.suffixes and log.parent.resolve().name == "agent"
    return dataclasses.replace(trial, marker_wins=True) if is_its_log and (trial := harbor_trial(log)) else None


def bridge_status(result: Message, tool: str) -> ToolStatus | None:
    """benchmaker runs pi's commands in its sandbox, through a bridge that puts the exit code first."""
    return ToolStatus.of_exit(found[1]) if (found := _BRIDGE_CODE.match(result.text)) else None


PROFILE = Profile(
    name="benchmaker",
    hosts_agents=True,
    readers=(
        Reader(
            name="benchmaker",
            recognises=lambda record: "turns" in record and ("key" in record or "instance_id" in record),
            read=_read,
            marks=rb'"turns"\s*:\s*\[|"n_turns"\s*:',
            validated=True,
        ),
    ),
    trial_of=_trial_of,
    status_readers=(bridge_status,),
)
