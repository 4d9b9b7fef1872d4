"""A conversation as the SDK saves it: `base_state.json`, and a file for each event in `events/`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replay_service.agents.common.chatlog import once_each
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig
from replay_service.agents.openhands import sdk
from replay_service.agents.profile import Neighbours
from replay_service.files.records import LogError, LogFile, quietly
from replay_service.files.salvage import Damage, damage_in
from replay_service.trajectory import Trajectory

_STATE_FILE = "base_state.json"
_EVENT_FILE = re.compile(r"event-(\d+)(?:-[^/]*)?\.json(?:\.gz|\.zst)?")


def _number_of(path: Path) -> int | None:
    return int(found[1]) if (found := _EVENT_FILE.fullmatch(path.name)) else None


def _folder_of_event(path: Path) -> Path | None:
    return None if _number_of(path) is None else path.parent


def main_file(path: Path, neighbours: Neighbours) -> Path | None:
    """For an event's file, the other file through which its conversation loads."""
    if (folder := _folder_of_event(path)) is None:
        return None
    state = folder.parent / _STATE_FILE
    main = state if state in neighbours and folder.name == "events" else neighbours.grouped(_folder_of_event)[folder][0]
    return None if main == path else main


def _only_record(path: Path) -> dict[str, Any]:
    records = list(quietly(path).records())
    if len(records) != 1:
        raise LogError(path, None, "the file must hold one JSON object")
    return dict(records[0])


def _events_in(folder: Path, file: LogFile) -> list[sdk.Event]:
    paths = {number: path for path in folder.glob("event-*") if (number := _number_of(path)) is not None}
    events = []
    for number in range(len(paths)):
        if number not in paths:
            raise LogError(folder, None, f"the file of event {number} is missing")
        try:
            events.append(_only_record(paths[number]))
        except LogError:
            if number < len(paths) - 1:
                raise
            file.warn(f"the last event, {paths[number].name}, is torn and was left out")
            return _before_torn(events, damage_in(quietly(paths[number]).head().decode().strip()), file)
    return events


def _before_torn(events: list[sdk.Event], torn: Damage, file: LogFile) -> list[sdk.Event]:
    """Each call of a reply is an event, so a torn event of the agent's may belong to the reply before it."""
    if torn.beginning.get("source") not in (None, "agent") or not events or events[-1]["kind"] != "ActionEvent":
        return events
    file.warn("a call of the last reply may be missing, so the run ends before that reply")
    while events and events[-1]["kind"] == "ActionEvent":
        events = events[:-1]
    return events


def _read(file: LogFile) -> Iterator[Trajectory]:
    if folder := _folder_of_event(file.path):
        saved = folder.parent / _STATE_FILE
        state = _only_record(saved) if saved.is_file() else {}
    else:
        records = list(file.records())
        if sdk.is_event(records[0]):  # a list of events
            events = _before_torn(records, file.damaged_lines[-1][1], file) if file.damaged_lines else records
            yield sdk.run_of(events, {}, once_each(file))
            return
        folder, state = file.path.with_name("events"), records[0]
    yield replace(sdk.run_of(_events_in(folder, file), state, once_each(file)), session=state.get("id"))


def _recognises(record: dict[str, Any]) -> bool:
    is_state = dig(record, "agent", "llm") is not None and "persistence_dir" in record
    return is_state or sdk.is_event(record)


READER = Reader(
    name="openhands-sdk",
    recognises=_recognises,
    read=_read,
    part_names=_EVENT_FILE.pattern,
    marks=rb'"persistence_dir"\s*:|"openrouter_app_name"\s*:',
)
