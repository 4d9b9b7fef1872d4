"""Request logs: a row for each model call, which repeats the history before it."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replay_service.agents.common.blocks import respelled
from replay_service.agents.common.chatlog import ChatLog, turn_of, turn_of_response
from replay_service.agents.profile import Neighbours
from replay_service.dialects import gemini, messages, responses
from replay_service.identity import identity
from replay_service.trajectory import Message, Text, Trajectory, Turn, opening_of, tail_of


def later_dump(path: Path, neighbours: Neighbours) -> Path | None:
    """In a folder with a file for each request, the next file, if it repeats all of this one's replies."""
    dumps = sorted(neighbours.grouped(_folder_of)[path.parent], key=_numbers_in)
    for later in dumps[dumps.index(path) + 1 :][:1]:
        own, theirs = (_replies_in(neighbours.runs_in(dump)) for dump in (path, later))
        if own and theirs[: len(own)] == own and theirs != own:
            return later
    return None


def _folder_of(path: Path) -> Path:
    return path.parent


def _numbers_in(path: Path) -> list[int]:
    return list(map(int, re.findall(r"\d+", path.name)))


def _replies_in(runs: Sequence[Trajectory]) -> list[int]:
    return _outline([turn.as_message() for run in runs for turn in run.turns])


class UnknownResponse(ValueError):
    pass


def reply_in(response: Any) -> Turn | None:
    """The reply in any API's response, in a bare message or in plain text. None if the call failed."""
    if isinstance(response, str):
        return Turn((Text(response),))
    if not isinstance(response, dict):
        raise UnknownResponse
    if response.get("error"):
        return None
    if response.get("choices") is not None:
        return turn_of_response(response)
    if response.get("candidates") is not None:
        return _with_parsed_arguments(gemini.read_reply(response))
    if isinstance(response.get("output"), list):
        return responses.read_reply(response)
    if response.get("type") == "message" or response.get("stop_reason"):
        content = response["content"] or []
        blocks = map(respelled, content if isinstance(content, list) else [content])
        return _with_parsed_arguments(messages.read_reply({**response, "content": list(blocks)}))
    message = response.get("message") or response
    if isinstance(message, dict) and message.get("role") == "assistant":
        return turn_of(message, response.get("finish_reason"), response.get("usage"))
    raise UnknownResponse


def _with_parsed_arguments(turn: Turn | None) -> Turn | None:
    return turn and replace(turn, rebuilt=bool(turn.calls))


@dataclass
class JoinedRun:
    log: ChatLog
    header: Trajectory  # without turns


class RequestLog:
    """Joins rows into runs. A row continues the run whose replies it holds, however the runs' rows are mixed."""

    def __init__(self) -> None:
        self.runs: list[JoinedRun] = []
        self._waiting: defaultdict[Hashable, list[JoinedRun]] = defaultdict(list)

    def continued_by(self, instance_id: str | None, request: Sequence[Message]) -> JoinedRun | None:
        """The run that `request` continues, brought up to it. Give it back with `keep`."""
        tail = tail_of(request)
        known = request[: len(request) - len(tail)]
        if not known or not (waiting := self._waiting.get(_key(instance_id, known))):
            return None
        outline = _outline(known)
        same = next((n for n, run in enumerate(waiting) if _outline(_answered(run)) == outline), None)
        run = waiting.pop(same or 0)
        run.log.messages = list(known) if same is None else _answered(run)
        run.log.add(*tail)
        return run

    def start(self, log: ChatLog, header: Trajectory) -> JoinedRun:
        self.runs.append(JoinedRun(log=log, header=header))
        return self.runs[-1]

    def keep(self, run: JoinedRun) -> None:
        """Runs wait in the order of their replies. One whose call failed keeps its place, for the retry."""
        waiting = self._waiting[_key(run.header.instance_id, _answered(run))]
        waiting.insert(0 if run.log.trailing else len(waiting), run)


def _answered(run: JoinedRun) -> list[Message]:
    """Its history up to the last reply. More follows only where a call failed."""
    history = run.log.messages
    return history[: len(history) - len(tail_of(history))]


def _outline(history: Sequence[Message]) -> list[int]:
    return [identity(replace(message, text=message.text.strip()), with_ids=False) for message in history]


def _key(instance_id: str | None, history: Sequence[Message]) -> Hashable:
    """The task and the replies. Agents rewrite the system prompt and old tool output as they go."""
    task = [message for message in opening_of(history) if message.role == "user"]
    return instance_id, hash(tuple(_outline([*task, *(m for m in history if m.role == "assistant")])))
