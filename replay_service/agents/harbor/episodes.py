"""terminus-2's `episode-N/` folders. Each has one call's request and reply, written before the step is."""

import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from replay_service.agents import plain_messages
from replay_service.agents.common.chatlog import ChatLog, messages_of
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig
from replay_service.agents.profile import Neighbours
from replay_service.dialects.base import objects
from replay_service.files.records import LogError, LogFile, quietly
from replay_service.trajectory import Message, Text, Trajectory, Turn, tail_of

_FOLDER = re.compile(r"episode-(\d+)")
_CALL_ID = re.compile(r"call_(\d+)_")
_DUMP = "debug.json"
_NO_REPLY = "ERROR!! NONE of the actions"  # the agent files this as the response, until it has asked again


class Episodes:
    def __init__(self, folder: Path, file: LogFile) -> None:
        self._folder, self._file = folder, file

    def response(self, number: int) -> str | None:
        text = self._text(number, "response.txt")
        return None if not text or text.startswith(_NO_REPLY) else text

    def add_from(self, start: int, log: ChatLog) -> None:
        """The calls that no step records, since the agent was stopped first."""
        for number in count(start):
            request, text = self._request(number), self.response(number)
            if not request and (prompt := self._text(number, "prompt.txt")):
                request = [*log.messages[: len(log.messages) - len(tail_of(log.messages))], Message("user", prompt)]
            request = request or log.messages
            echo = next(iter(self._request(number + 1)[len(request) :]), None)
            if echo and echo.role == "assistant" and (echo.calls or not text):
                turn = Turn((*([Text(echo.text)] if echo.text else []), *echo.calls))
            elif text and request and not any(message.calls for message in request):  # the file has no tool calls
                turn = Turn((Text(text),))
            else:
                if text or self.response(number + 1):
                    self._file.warn(f"the call of episode-{number} is not saved whole, so the run ends before it")
                return
            log.messages = list(request)
            log.reply(turn)

    def number_of(self, reply: str) -> int | None:
        """The first episode with this response."""
        numbers = sorted(number for path in self._folder.glob("episode-*") if (number := _number_of(path)) is not None)
        return next((number for number in numbers if self.response(number) == reply), None)

    def _text(self, number: int, name: str) -> str | None:
        path = self._folder / f"episode-{number}" / name
        try:
            return path.read_bytes().decode("utf-8-sig") if path.is_file() else None
        except (OSError, UnicodeDecodeError) as error:
            self._file.warn(f"episode-{number}/{name} cannot be read: {getattr(error, 'strerror', 'not UTF-8 text')}")
            return None

    def _request(self, number: int) -> list[Message]:
        dump = _dump_in(self._folder / f"episode-{number}" / _DUMP)
        return [message for logged in objects(dump, "messages") for message in messages_of(logged)]


def _dump_in(path: Path) -> Any:
    try:
        return next(quietly(path).records(), {})
    except LogError:  # it is missing or torn, and `prompt.txt` will do
        return {}


def number_in(calls: list[dict[str, Any]]) -> int | None:
    """A step's episode, as the id of its first call gives it."""
    return int(found[1]) if calls and (found := _CALL_ID.match(calls[0].get("tool_call_id") or "")) else None


def _number_of(folder: Path) -> int | None:
    return int(found[1]) if (found := _FOLDER.fullmatch(folder.name)) else None


def _run_folder(path: Path) -> Path | None:
    return path.parent.parent if path.name == _DUMP and _number_of(path.parent) is not None else None


def log_that_holds(path: Path, neighbours: Neighbours) -> Path | None:
    """If `path` is a request dump, the other file through which its run loads: the ATIF file, else the first dump."""
    if (folder := _run_folder(path)) is None:
        return None
    logs = [log for log in sorted(folder.glob("trajectory.json*")) if log in neighbours and neighbours.runs_in(log)]
    dumps = sorted(neighbours.grouped(_run_folder)[folder], key=lambda dump: _number_of(dump.parent) or 0)
    main = next((log for log in (*logs, *dumps) if neighbours.reader_of(log)), path)
    return None if main == path else main


def _read(file: LogFile) -> Iterator[Trajectory]:
    if (folder := _run_folder(file.path)) is None:
        yield from plain_messages.read(file)
        return
    log = ChatLog()
    Episodes(folder, file).add_from(0 if (folder / "episode-0").is_dir() else _number_of(file.path.parent) or 0, log)
    yield Trajectory(log.turns, model=dig(_dump_in(file.path), "model"))


READER = Reader(
    name="terminus-episodes",
    recognises=lambda record: record.keys() >= {"messages", "log_event_type"},
    read=_read,
    marks=rb'"log_event_type"\s*:',
    part_names=f"{_FOLDER.pattern}/{_DUMP}",
    single_requests=True,
)
