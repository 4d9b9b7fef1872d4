"""mini-swe-agent's `.traj.json`, versions 1 and 2, with commands in text or in tool calls."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from replay_service.agents.common.chatlog import ChatLog, messages_of, once_each, turn_of, turn_of_response
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig, id_of, number_of, timing_of
from replay_service.dialects import responses
from replay_service.dialects.base import objects
from replay_service.files.records import LogFile
from replay_service.trajectory import Message, Trajectory, Turn

NAME = "mini-swe-agent"
_FORMAT = "mini-swe-agent-"
_RETURN_CODE = re.compile(r"<returncode>(-?\d{1,9})</returncode>")


def wrote(messages: Sequence[dict[str, Any]]) -> bool:
    """Whether a list of messages with nothing around it is this agent's."""
    return any(
        (role := message.get("role")) == "exit"
        or ("extra" in message and dig(message, "extra", "response"))
        or (role == "user" and _RETURN_CODE.match(str(message.get("content"))))
        for message in messages
    )


def trajectory_of(document: dict[str, Any], warn: Callable[[str], None] | None = None) -> Trajectory:
    log, model, previous_time = ChatLog(warn=warn), None, None
    for message in objects(document, "messages"):
        time = number_of(dig(message, "extra", "timestamp") or message.get("timestamp"))
        response = message if message.get("object") == "response" else dig(message, "extra", "response")
        model = model or dig(response, "model")
        if message.get("role") == "assistant" or response is message:
            if turn := _reply(message, response):
                stored = log.reply(replace(turn, timing=timing_of(previous_time, ended=time)))
                log.report(stored, None if response is message else message)
        elif message.get("role") != "exit":
            # A reply with no valid action leaves the history. Recent releases keep it on the error message.
            if discarded := _turn_in(response):
                log.reply(discarded, kept=False)
            log.add(*_inputs(message))
        previous_time = time
    turns = log.turns
    if turns and not any(turn.calls for turn in turns) and any(message.role == "assistant" for message in log.messages):
        turns = (replace(turns[0], tools=()), *turns[1:])  # text mode
    model = model or dig(document, "info", "config", "model", "model_name")
    return Trajectory(turns, id_of(document.get("instance_id")), None, model, NAME, trailing=log.trailing)


def _turn_in(response: Any) -> Turn | None:
    if not isinstance(response, dict):
        return None
    if "output" not in response:
        return turn_of_response(response)
    turn = responses.read_reply({**response, "status": response.get("status") or "completed"})
    return turn and replace(turn, response_id=None)


def _reply(message: dict[str, Any], response: Any) -> Turn | None:
    if response is message:
        return _turn_in(response)
    logged, sent = turn_of(message, message.get("finish_reason"), message.get("usage")), _turn_in(response)
    if sent is None:
        return logged
    # Version 1 keeps the reasoning only in the response. Where the two differ, the agent acted on the message.
    if sent.as_message() == logged.as_message() and (sent.reasoning or not logged.reasoning):
        return sent
    return replace(logged, finish_reason=sent.finish_reason, usage=sent.usage)


def _inputs(message: dict[str, Any]) -> Iterator[Message]:
    for read in messages_of(message) if "role" in message else responses.read_items([message]):
        logged = number_of(dig(message, "extra", "returncode"))
        code = None if logged is None else int(logged)
        if code is None and (printed := _RETURN_CODE.match(read.text)):
            code = int(printed[1])
        yield replace(read, exit_code=code)


def _read(file: LogFile) -> Iterator[Trajectory]:
    warn = once_each(file)
    for document in file.records():
        version = document.get("trajectory_format") or f"{_FORMAT}1"
        if version.removeprefix(_FORMAT).partition(".")[0] != "1":
            raise file.error(f"{version} is newer than this release reads")
        yield trajectory_of(document, warn)


def _recognises(record: dict[str, Any]) -> bool:
    named = str(record.get("trajectory_format")).startswith(_FORMAT)
    return named or ("messages" in record and dig(record, "info", "model_stats") is not None)


READER = Reader(
    name=NAME,
    recognises=_recognises,
    read=_read,
    marks=rb'"trajectory_format"\s*:\s*"mini-swe-agent|"model_stats"\s*:',
    opening=rb'\{\s*"info":\s*\{\s*"model_stats":\s*\{',
)
