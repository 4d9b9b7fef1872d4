"""Plain chat messages: rows with `messages`, bare lists, request logs, and fixtures written by hand."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from replay_service.agents import mini_swe_agent
from replay_service.agents.common.chatlog import ChatLog, turn_of_response
from replay_service.agents.common.reader import Reader, rows_of
from replay_service.agents.common.values import dig, id_of, number_of, reward_of, timing_of, tools_of
from replay_service.agents.profile import (
    Profile,
)
from replay_service.dialects.base import objects, optional
from replay_service.files.records import LogFile
from replay_service.jsontext import loads
from replay_service.trajectory import Trajectory


def _read(file: LogFile) -> Iterator[Trajectory]:
    return map(_trajectory, rows_of(file, "messages", _is_message))


def _trajectory(row: dict[str, Any]) -> Trajectory:
    if isinstance(row["messages"], str):
        row = {**row, "messages": loads(row["messages"])}
    logged = objects(row, "messages")
    if mini_swe_agent.wrote(logged):
        run = mini_swe_agent.trajectory_of(row)
    else:
        log = ChatLog(tools_of(row.get("tools")))
        log.take(logged)
        _add_last_reply(log, row)
        run = Trajectory(log.turns, trailing=log.trailing)
    model = optional(row, "model", str) or dig(row, "response", "model") or run.model
    return replace(run, instance_id=id_of(row.get("instance_id")), model=model, reward=reward_of(row.get("reward")))


def _add_last_reply(log: ChatLog, row: dict[str, Any]) -> None:
    """A request log keeps it outside `messages`. `response` may hold calls that were parsed from its text."""
    response = row.get("raw_response") or row.get("response")
    if isinstance(response, dict) and "choices" in response:
        usage = response.get("usage") or dig(row, "response", "usage")
        if turn := turn_of_response({**response, "usage": usage}):
            log.reply(replace(turn, timing=timing_of(duration=number_of(row.get("latency_sec")))))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and ("content" in value or "tool_calls" in value)


def _recognises(record: dict[str, Any]) -> bool:
    logged = record.get("messages")
    if isinstance(logged, str):  # data sets often keep the list as JSON text
        return logged.startswith("[") and '"role"' in logged
    return _is_message(record) or (isinstance(logged, list) and any(map(_is_message, logged)))


PROFILE = Profile(
    name="openai-messages",
    hosts_agents=True,
    output_starts=("<tool_response>",),  # as chat templates write it
    readers=(
        Reader(
            name="openai-messages",
            recognises=_recognises,
            read=_read,
            marks=rb'"role"\s*:\s*"(system|user|assistant|agent)"',
            single_requests=True,
        ),
    ),
)
