"""OpenHands' tools, as actions. Its one shell keeps its directory and variables."""

from replay_service.actions import LONGEST_SECONDS, Action, Feed, Run, Start
from replay_service.agents.common import playing
from replay_service.agents.common.playing import Playing, Use

_STILL_RUNNING = r"\[The command (?:has no new output|timed out) after ([\d.]+) seconds"
_FOREGROUND = "foreground"  # the command that it has stopped waiting for
_KEYS = {"C-c": "\x03", "C-d": "\x04", "": ""}


def _terminal(use: Use) -> list[Action]:
    waited = use.in_result(_STILL_RUNNING)
    seconds = min(float(waited or LONGEST_SECONDS), LONGEST_SECONDS)
    if use.flag("is_input") or not use.command:
        return [Feed(_FOREGROUND, _KEYS.get(use.command, use.command + "\n"), seconds, reports=not waited)]
    if waited:
        return [Start(_FOREGROUND, use.command, seconds=seconds)]
    return [Run(use.command, keeps="all", timeout=use.seconds("timeout"), timeout_code=-1)]


PLAYING = Playing(
    tools={**dict.fromkeys(("execute_bash", "terminal"), _terminal), **playing.without_effect("task_tracker")},
    uses_in=playing.functions_in,
    start_up=playing.reading_start_files("-ic"),
    refusals=(
        *playing.EDITOR_REFUSALS,
        r"[\s\S]*\[Your command .* is NOT executed|(?:ERROR: )?Cannot execute multiple commands|Error validating ",
    ),
    failures=playing.EDITOR_FAILURES,
    wrapping=(
        r"\AEXECUTION RESULT of \[\w+\]:\n",
        *playing.EDITOR_WRAPPING,
        r"\x1b\[\?2004[hl]",  # its terminal's own codes
        r"(?:\n?\[(?:The command completed|Current working|Python interpreter:|Command finished) .*\])+\s*\Z",
    ),
    cuts=(
        *playing.EDITOR_CUTS,
        r"\[\.\.\. Observation truncated due to length \.\.\.\]|\A\[Previous command outputs are truncated.*",
    ),
)
