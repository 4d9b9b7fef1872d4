"""SWE-agent's `.traj` files."""

from collections.abc import Callable, Iterator
from typing import Any

from replay_service import jsontext
from replay_service.agents.common.chatlog import ChatLog, messages_of, once_each, turn_of
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig
from replay_service.agents.profile import (
    Profile,
)
from replay_service.dialects.base import objects
from replay_service.files.records import LogFile
from replay_service.trajectory import Text, ToolCall, Trajectory, Turn

_GAVE_UP = "Exit due to "  # the agent's own words, filed as a reply, at a cost limit or after repeated errors


def _read(file: LogFile) -> Iterator[Trajectory]:
    name = file.plain_name.stem.removesuffix(".traj")
    for document in file.records():
        for attempt in objects(document, "attempts") or [document]:
            yield _trajectory(attempt, name, once_each(file))


def _trajectory(document: dict[str, Any], instance_id: str, warn: Callable[[str], None]) -> Trajectory:
    history = objects(document, "history")
    # The agent sends only its own entries. Others belong to helpers, and come without their prompts.
    main = history[0].get("agent") if history else None
    if any(entry["role"] == "assistant" and entry.get("agent", main) != main for entry in history):
        warn(f"the replies of agents other than {main!r:.40} are not served")
    history = [entry for entry in history if entry.get("agent", main) == main]
    log = ChatLog(None if any(entry.get("tool_calls") for entry in history) else (), warn)
    for entry in history:
        if entry["role"] != "assistant" or entry.get("is_demo"):
            call_ids = entry.get("tool_call_ids") or [entry.get("tool_call_id")]
            log.add(*messages_of({**entry, "tool_call_id": call_ids[0]}))
        elif (turn := turn_of(entry)).calls or not turn.text.startswith(_GAVE_UP):
            log.report(log.reply(turn), entry)
    if submit := _unlisted_submit(document, log.turns):
        log.reply(submit)
    config = document.get("replay_config")
    model = dig(jsontext.loads(config) if isinstance(config, str) else config, "agent", "model", "name")
    return Trajectory(log.turns, instance_id, None, model, "swe-agent", trailing=log.trailing)


def _unlisted_submit(document: dict[str, Any], turns: tuple[Turn, ...]) -> Turn | None:
    """Some releases end `history` before the last reply, which `trajectory` has as text and a rendered command."""
    steps = objects(document, "trajectory")
    if not turns or len(steps) != len(turns) + 1 or dig(document, "info", "exit_status") != "submitted":
        return None
    if steps[-1]["action"].strip() != "submit":
        return None
    text = (Text(steps[-1]["response"]),) if steps[-1].get("response") else ()
    return Turn((*text, ToolCall("", "submit", "{}")), rebuilt=True) if turns[-1].calls else Turn(text)


def _recognises(record: dict[str, Any]) -> bool:
    attempts = record.get("attempts")
    history = dig(attempts[0] if isinstance(attempts, list) and attempts else record, "history")
    if not isinstance(history, list) or not history or dig(history[0], "role") is None:
        return False
    return "agent" in history[0] or "trajectory" in record


PROFILE = Profile(
    name="swe-agent",
    readers=(
        Reader(
            name="swe-agent", recognises=_recognises, read=_read, marks=rb'"trajectory"\s*:\s*\[', suffixes=(".traj",)
        ),
    ),
    volatile_lines=(r"\(?Current directory:",),
    log_lacks=frozenset({"old output"}),  # its history processors shorten that
    user_messages_are_output=True,
    output_starts=("OBSERVATION:", r"[\s\S]*\nbash-\$\s*\Z"),
    task_templates=(r"<uploaded_files>.*?<pr_description>\n(.*)\n</pr_description>",),
)
