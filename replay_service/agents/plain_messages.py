"""Plain chat messages: rows with `messages`, bare lists, request logs, and fixtures written by hand."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from replay_service.agents.common.chatlog import ChatLog, header_of, messages_of, once_each
from replay_service.agents.common.reader import Reader, rows_of
from replay_service.agents.common.requestlog import RequestLog, UnknownResponse, reply_in
from replay_service.agents.common.values import (
    decoded,
    decoded_or_text,
    dig,
    number_of,
    timing_of,
    tools_of,
)
from replay_service.agents.mini_swe_agent import log as mini_swe_agent
from replay_service.agents.profile import Profile
from replay_service.dialects.base import objects
from replay_service.files.records import LogFile
from replay_service.trajectory import Trajectory, Turn

_MESSAGE_FIELDS = ("messages", "conversations", "conversation", "trajectory")  # as data sets name the list


def read(file: LogFile) -> Iterator[Trajectory]:
    requests, warn = RequestLog(), once_each(file)
    for row in map(_normalised, rows_of(file, "messages", _is_message)):
        header = header_of(row)
        if mini_swe_agent.wrote(row["messages"]):
            run = mini_swe_agent.trajectory_of(row, warn)
            yield replace(run, instance_id=header.instance_id, model=header.model or run.model, reward=header.reward)
        elif row["response"] or row.get("raw_response") or (row.get("error") and requests.runs):
            _take_request(requests, row, header, warn)
        else:
            log = _log_of(row, warn)
            yield replace(header, turns=log.turns, trailing=log.trailing)
    for joined in requests.runs:
        yield replace(joined.header, turns=joined.log.turns, trailing=joined.log.trailing)


def _normalised(row: dict[str, Any]) -> dict[str, Any]:
    """With the request's fields at the top, the system prompt among the messages, and no JSON left as text."""
    row = {**row, **_request_in(row)}
    field = next((name for name in _MESSAGE_FIELDS if row.get(name) is not None), None)
    if field is None and "messages" not in row:
        raise KeyError("messages")
    logged = objects({"messages": decoded(row[field or "messages"])}, "messages")
    if (
        row.get("system")
        and isinstance(row["system"], str | list)
        and dig(next(iter(logged), None), "role") != "system"
    ):
        blocks = row["system"] if isinstance(row["system"], list) else [row["system"]]
        logged = [*({"role": "system", "content": [block]} for block in blocks), *logged]
    return {**row, "messages": logged, "response": _response_in(row)}


def _request_in(row: dict[str, Any]) -> dict[str, Any]:
    request = decoded_or_text(row.get("request"))
    request = decoded_or_text(dig(request, "body")) or request
    return request if dig(request, "messages") and not row.get("messages") else {}


def _response_in(row: dict[str, Any]) -> Any:
    """Text that is JSON but no API's response is the model's own."""
    response = decoded_or_text(row.get("response"))
    if isinstance(row.get("response"), str):
        is_response = any(dig(response, name) for name in ("choices", "candidates", "role", "object"))
        return response if is_response else row["response"]
    return decoded_or_text(dig(response, "body")) or response


def _log_of(row: dict[str, Any], warn: Callable[[str], None]) -> ChatLog:
    log = ChatLog(tools_of(row.get("tools")), warn)
    log.take(row["messages"])
    return log


def _take_request(requests: RequestLog, row: dict[str, Any], header: Trajectory, warn: Callable[[str], None]) -> None:
    reply = _reply_of(row, warn)
    request = [message for logged in row["messages"] for message in messages_of(logged)]
    if reply and request and request[-1] == reply.as_message():  # the row was written once the history had the reply
        row, request = {**row, "messages": row["messages"][:-1]}, request[:-1]
    elif isinstance(row["response"], str) and request and request[-1].role == "assistant":
        warn("`response` is text that follows a reply; it is not served")
        reply = None
    run = requests.continued_by(header.instance_id, request) or requests.start(_log_of(row, warn), header)
    if reply:
        tools = tools_of(row.get("tools"))
        run.log.report(run.log.reply(replace(reply, tools=None if tools == run.log.tools else tools)))
        run.log.tools = tools
    if header.reward is not None:
        run.header = replace(run.header, reward=header.reward)
    requests.keep(run)


def _reply_of(row: dict[str, Any], warn: Callable[[str], None]) -> Turn | None:
    """`raw_response` comes first, since `response` may hold calls that were parsed from its text."""
    response = row["raw_response"] if dig(row, "raw_response", "choices") else row["response"]
    if isinstance(response, dict):
        response = {**response, "usage": response.get("usage") or dig(row, "response", "usage") or row.get("usage")}
    try:
        turn = reply_in(response) if response or not row.get("error") else None
    except UnknownResponse:
        warn("`response` is in no known API's shape; it is not served")
        return None
    return turn and replace(turn, timing=timing_of(duration=number_of(row.get("latency_sec"))))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and ("content" in value or "tool_calls" in value)


def _lists_messages(value: Any) -> bool:
    value = decoded_or_text(value)
    return isinstance(value, list) and any(map(_is_message, value))


def _recognises(record: dict[str, Any]) -> bool:
    if isinstance(logged := record.get("messages"), str):  # even if it is cut short, which reading it will report
        return logged.startswith("[") and '"role"' in logged
    lists = [_request_in(record).get("messages"), *map(record.get, _MESSAGE_FIELDS)]
    return _is_message(record) or any(map(_lists_messages, lists))


PROFILE = Profile(
    name="openai-messages",
    hosts_agents=True,
    output_starts=("<tool_response>",),  # as chat templates write it
    readers=(
        Reader(
            name="openai-messages",
            recognises=_recognises,
            read=read,
            marks=rb'"role"\s*:\s*"(system|user|assistant|agent)"',
            single_requests=True,
        ),
    ),
)
