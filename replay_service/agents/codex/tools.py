"""Codex's tools, as actions."""

import re
from contextlib import suppress

from replay_service import jsontext
from replay_service.actions import LONGEST_SECONDS, Action, Feed, Patch, Run, Start
from replay_service.agents.common import playing
from replay_service.agents.common.playing import Playing, Use

_RUNNING = r"\A(?:.*\n){0,2}Process running with session ID (\d+)"
# It applies a patch itself where that is all that a command does.
_PATCH = re.compile(
    r"""\s*(?:cd\s+(['"]?)(?P<folder>[^\n&'"]+?)\1\s*&&\s*)?apply_?patch\s*<<-?\s*(['"]?)(\w+)\3\n"""
    r"(?P<patch>.*)\n\4\s*",
    re.DOTALL,
)


def _command(use: Use, timeout: float) -> list[Action]:
    words = use.get("command")
    if isinstance(words, list) and words[0] in ("apply_patch", "applypatch"):
        return [Patch(words[1], use.directory)]
    if found := _PATCH.fullmatch(words[-1] if isinstance(words, list) else use.command):
        folder = found["folder"] or "."
        return [Patch(found["patch"], folder if folder.startswith("/") else f"{use.directory or '.'}/{folder}")]
    if handle := use.in_result(_RUNNING):
        return [Start(handle, use.command, use.directory, use.seconds("yield_time_ms", 10, unit=0.001))]
    return [Run(use.command, use.directory, timeout=timeout)]


def _write_stdin(use: Use) -> list[Action]:
    seconds = use.seconds("yield_time_ms", 0.25, unit=0.001) if use.in_result(_RUNNING) else LONGEST_SECONDS
    return [Feed(str(use.get("session_id")), use.text("chars", default=""), seconds)]


def _decode(result: str) -> str:
    """Older releases wrap the output in JSON."""
    with suppress(ValueError, LookupError, TypeError):
        if "exit_code" in (fields := jsontext.loads(result))["metadata"]:
            return str(fields["output"])
    return result


PLAYING = Playing(
    tools={
        "exec_command": lambda use: _command(use, LONGEST_SECONDS),
        **dict.fromkeys(
            ("shell", "shell_command", "local_shell", "container.exec"),
            lambda use: _command(use, use.seconds("timeout_ms", unit=0.001)),
        ),
        "write_stdin": _write_stdin,
        "apply_patch": lambda use: [Patch(use.text("input"))],
        "spawn_agent": playing.delegate,
        **playing.without_effect("update_plan", "view_image", "wait_agent", "close_agent", "request_user_input"),
    },
    refusals=(
        r"aborted by user|(?:exec command |patch )?rejected|failed to parse function arguments|unsupported call",
        r"write_stdin failed: stdin is closed",
    ),
    failures=(r"(?:write_stdin|exec_command) failed",),
    wrapping=(
        r"\A(?:(?:Chunk ID:|Wall time:|Process|Exit code:|Original token count:|Total output lines:) .*\n)+Output:\n",
        r"\A(?:Warning: truncated output.*\n)?Total output lines: \d+\n\n",
    ),
    cuts=(r"…\d+ (?:tokens|chars) truncated…", r"\[\.\.\. omitted \d+ of \d+ lines \.\.\.\]"),
    decode=_decode,
)
