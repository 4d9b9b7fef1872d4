"""SWE-agent's `.traj` files."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from replay_service import jsontext
from replay_service.actions import Action, Edit, Run, Search, Splice, Write
from replay_service.agents.common import playing
from replay_service.agents.common.chatlog import ChatLog, messages_of, once_each, turn_of
from replay_service.agents.common.playing import Playing, Use
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig
from replay_service.agents.profile import (
    Profile,
)
from replay_service.dialects.base import objects
from replay_service.files.records import LogFile
from replay_service.trajectory import Text, ToolCall, Trajectory, Turn

_WINDOW_COMMANDS = ("goto", "scroll_up", "scroll_down", "search_file")  # they only show more of the open file
_PARAMETERS = {
    "open": ("path",),
    "create": ("filename",),
    "find_file": ("file_name", "dir"),
    "search_dir": ("search_term", "dir"),
}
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


def _uses_in(reply: str) -> list[Use]:
    """Its last fenced block is a command: one of its own, or the shell's."""
    blocks = re.findall(r"^```\S*\n(.*?)\n```\s*$", reply, re.DOTALL | re.MULTILINE)
    if (uses := playing.functions_in(reply)) or not blocks:
        return uses
    command = blocks[-1].strip()
    if found := re.fullmatch(r"edit (\d+):(\d+)\n(.*?)\n?end_of_edit", command, re.DOTALL):
        return [Use("edit", {"start_line": found[1], "end_line": found[2], "replacement_text": found[3]})]
    name, *words = [word.strip("\"'") for word in re.findall(r"\"[^\"]*\"|'[^']*'|\S+", command)] or [""]
    if name in (*_PARAMETERS, *_WINDOW_COMMANDS, "edit", "insert", "str_replace_editor", "submit"):
        return [Use(name, dict(zip(_PARAMETERS.get(name, ()), words, strict=False)))]
    return [Use("bash", {"command": command})]


def _edit(use: Use) -> list[Action] | None:
    """Of the open file, which each result names."""
    if not (path := use.in_result(r"\(Open file: (/.*)\)\s+\(Current directory")):
        return None
    if use.get("search") is not None:
        return [Edit(path, [(use.text("search"), use.text("replace"), None if use.flag("replace-all") else 1)])]
    return [Splice(path, int(use.get("start_line")) - 1, int(use.get("end_line")), use.text("replacement_text") + "\n")]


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
    playing=Playing(
        tools={
            "bash": lambda use: [Run(use.command, keeps="all")],
            "open": lambda use: [Search(use.path)],
            "create": lambda use: [Write(use.text("filename"), "\n", overwrites=False, makes_folders=False)],
            "edit": _edit,
            "find_file": playing.list_files,
            "search_dir": playing.grep,
            **playing.without_effect(*_WINDOW_COMMANDS),
        },
        uses_in=_uses_in,
        start_up=playing.reading_start_files("-c"),
        refusals=(
            *playing.EDITOR_REFUSALS,
            r"(?:OBSERVATION:\s*)?Your (?:proposed edit has intro|output was not form)",
        ),
        failures=(*playing.EDITOR_FAILURES, r"(?:File|Directory) .* not found|Error: File|Your edit was not applied"),
        wrapping=(
            r"\AOBSERVATION:\n",
            *playing.EDITOR_WRAPPING,
            r"\AYour command ran successfully and did not produce any output\.",
            r"\n?\(Open file: .*\)\n\(Current directory: .*\)\nbash-\$\s*\Z",
        ),
        cuts=playing.EDITOR_CUTS,
    ),
)
