"""terminus-2's replies. The model writes JSON or XML text, and Harbor stores prose and invented tool calls."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from replay_service.actions import Type
from replay_service.agents.common.playing import Playing, Use, reading_start_files
from replay_service.agents.profile import Profile
from replay_service.dialects.base import text_of
from replay_service.trajectory import Text, Turn

NAME = "terminus-2"
SUMMARISER = "terminus-2-summarization"

_COMMAND, _DONE = "bash_command", "mark_task_complete"
_PROSE = re.compile(r"(?:Analysis: (.*?))?(?:(?:\A|\n)Plan: (.*))?", re.DOTALL)
_JSON_KEYSTROKES = re.compile(r'"keystrokes"\s*:\s*("(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*")')
_XML_KEYSTROKES = re.compile(r"<keystrokes[^>]*>(.*?)</keystrokes>", re.DOTALL)
_REFUSED = "Previous response had parsing errors"


def has_only_its_calls(calls: Sequence[dict[str, Any]]) -> bool:
    """False for an agent that is built on it and has real tools."""
    return all(call["function_name"] in (_COMMAND, _DONE) for call in calls)


def is_digest(text: str, calls: Sequence[dict[str, Any]], results: Sequence[dict[str, Any]]) -> bool:
    """False for the steps that Harbor keeps verbatim: all with `raw_content`, and those that it could not parse."""
    refused = any(text_of(result.get("content")).startswith(_REFUSED) for result in results)
    return bool(calls) or (not refused and _PROSE.fullmatch(text) is not None)


def rebuilt_reply(text: str, calls: Sequence[dict[str, Any]], parser: str | None) -> str | None:
    """What the model may have written. None if the step's text is not Harbor's prose."""
    if (prose := _PROSE.fullmatch(text)) is None:
        return None
    commands = [call["arguments"] for call in calls if call["function_name"] == _COMMAND]
    done = any(call["function_name"] == _DONE for call in calls)
    return _written(parser, prose[1] or "", prose[2] or "", commands, done)


def _written(parser: str | None, analysis: str, plan: str, commands: Sequence[dict[str, Any]], done: bool) -> str:
    if parser == "xml":
        return _xml(analysis, plan, commands, done)
    reply = {"analysis": analysis, "plan": plan, "commands": commands, "task_complete": done}
    return json.dumps(reply, indent=2, ensure_ascii=False)


def _xml(analysis: str, plan: str, commands: Sequence[dict[str, Any]], done: bool) -> str:
    """Its parser takes the text between the tags as it stands, so nothing is escaped."""
    keystrokes = "".join(
        f'<keystrokes duration="{command.get("duration", 1.0)}">{command["keystrokes"]}</keystrokes>\n'
        for command in commands
    )
    return (
        f"<response>\n<analysis>\n{analysis}\n</analysis>\n<plan>\n{plan}\n</plan>\n"
        f"<commands>\n{keystrokes}</commands>\n<task_complete>{json.dumps(done)}</task_complete>\n</response>"
    )


def _without_warnings(text: str) -> str:
    """They are about the form of a reply, and one that we rebuilt has another."""
    return text.partition("\n\n")[2] if text.startswith("Previous response had warnings:") else text


def _command_in(reply: str) -> str:
    keystrokes = [json.loads(text, strict=False) for text in _JSON_KEYSTROKES.findall(reply)]
    return "".join(keystrokes or _XML_KEYSTROKES.findall(reply)).strip() or "(no keystrokes)"


def _uses_in(reply: str) -> list[Use]:
    """All that a reply types is one call, since one screen answers it."""
    if "<response>" in reply and "<commands" in reply:
        typed = re.findall(r"<keystrokes([^>]*)>(.*?)</keystrokes>", reply, re.DOTALL)
        commands = [
            {"keystrokes": keys, "duration": "".join(re.findall(r"[\d.]+", tag)[:1]) or 1} for tag, keys in typed
        ]
        return [Use(_COMMAND, {"commands": commands})]
    for start in re.finditer(r'\{\s*"', reply):
        with suppress(ValueError, RecursionError):
            if "commands" in (fields := json.JSONDecoder(strict=False).raw_decode(reply, start.start())[0]):
                return [Use(_COMMAND, fields)]
    return [Use(_COMMAND, {})] if _JSON_KEYSTROKES.search(reply) else []


def _typed(use: Use) -> list[Type]:
    commands = [Use("", command) for command in use.arguments.get("commands", [use.arguments])]
    return [Type(each.text("keystrokes"), min(each.seconds("duration", 1), 60)) for each in commands]


def _closing_turn(last: Turn) -> Turn:
    """It takes an empty reply for a mistake, and asks again without end."""
    parser = "xml" if "<response>" in last.text else "json"
    return Turn((Text(_written(parser, "The recording ends here.", "Stop.", [], done=True)),))


PROFILE = Profile(
    name=NAME,
    # Its prompt ends with a screen, and each screen names a host that is new in each trial.
    volatile_text=(r"\nCurrent terminal state:[\s\S]*", r"@[\w.-]+:(?=[/~])"),
    opening_marks=("You are an AI assistant tasked with solving command-line tasks",),
    user_messages_are_output=True,
    output_starts=("New Terminal Output:", "Current Terminal Screen:", "Current terminal state:"),
    quoted_output=(r"\*\*Current Terminal Screen:\*\*[\s\S]*",),
    task_templates=(r"You are an AI assistant.*?\nTask Description:\n(.*)\nCurrent terminal state:",),
    unwrappers=(_without_warnings,),
    command_in=_command_in,
    closing_turn=_closing_turn,
    side_call_phrases=("hand off your work", "picking up work from a previous", "the next agent has a few questions"),
    playing=Playing(
        tools={_COMMAND: _typed},
        uses_in=_uses_in,
        start_up=reading_start_files("-lic"),
        refusals=(_REFUSED,),
        wrapping=(
            r"\A[\s\S]*?(?:New Terminal Output|Current Terminal Screen):\n",
            r"\n\nAre you sure you want to mark the task as complete[\s\S]*",
            r"(?m)(?:root|(?<!\S)[\w-]+)@[\w.-]+:[/~].*?[#$](?: .*(?:\n>(?: .*)?$)*|$)",  # what was typed
        ),
        cuts=(r"\[\.\.\. output limited to .*\]",),
    ),
)
