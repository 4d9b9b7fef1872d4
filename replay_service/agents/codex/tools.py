"""Codex's tools, as actions."""

import re
from contextlib import suppress
from dataclasses import replace

from replay_service import jsontext
from replay_service.actions import LONGEST_SECONDS, Action, Feed, Patch, Run, Start
from replay_service.agents.codex.scripts import calls_in
from replay_service.agents.common import playing
from replay_service.agents.common.playing import Playing, Use

_RUNNING = r"\A(?:.*\n){0,2}Process running with session ID (\d+)"
_PRINTED = re.compile(r'\{"chunk_id":[^{}]*?,"output":("(?:[^"\\]|\\.)*")\}')  # a command's result, by a script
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


def _script(use: Use) -> list[Action] | None:
    """A script's calls are played like calls of the model's own."""
    calls, printed = calls_in(use.text("input")), [found[0] for found in _PRINTED.finditer(use.result)]
    seconds, actions = float(use.in_result(r"\AScript completed\nWall time ([\d.]+)") or 0), list[Action]()
    tells_all = len(printed) == sum(name in ("exec_command", "write_stdin") for name, _ in calls)
    for name, argument in calls:
        inner = Use(name, argument if isinstance(argument, dict) else {"input": argument})
        session = None
        if name in ("exec_command", "write_stdin") and tells_all:
            session = Use("", {}, printed.pop(0)).in_result(r'"session_id":(\d+)')
        elif name == "write_stdin" or (name == "exec_command" and seconds >= inner.seconds("yield_time_ms", 10, 0.001)):
            session = "0"  # it may still have been running
        own = PLAYING.actions_of(inner._replace(result=f"Process running with session ID {session}" if session else ""))
        if own is None:
            return None
        actions += [replace(each, reports=tells_all) if isinstance(each, Feed) else each for each in own]
    return actions


def _decode(result: str) -> str:
    """Scripts and older releases wrap the output in JSON."""
    with suppress(ValueError, LookupError, TypeError):
        if result.startswith("Script completed\n"):
            return _PRINTED.sub(lambda found: jsontext.loads(found[1]), result)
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
        "exec": _script,
        "apply_patch": lambda use: [Patch(use.text("input"))],
        "spawn_agent": lambda use: playing.delegate(use) if use.result[:1] in ("{", "") else [],  # else it failed
        **playing.without_effect("update_plan", "view_image", "wait_agent", "close_agent", "request_user_input"),
        **playing.without_effect("wait", "list_agents"),
    },
    start_up=playing.reading_start_files("-lc"),
    refusals=(
        r"aborted by user|(?:exec command |patch )?rejected|failed to parse function arguments|unsupported call",
        r"write_stdin failed: stdin is closed|Script failed\n.*\nOutput:\nScript error:\nSyntaxError",
    ),
    failures=(r"(?:write_stdin|exec_command) failed",),
    wrapping=(
        r"\A(?:(?:Chunk ID:|Wall time:|Process|Exit code:|Original token count:|Total output lines:) .*\n)+Output:\n",
        r"\AScript completed\nWall time .*\nOutput:\n(?:\{\})*",  # a patch's result is {}
        r"\A(?:Warning: truncated output.*\n)?Total output lines: \d+\n\n",
    ),
    cuts=(
        r"…\d+ (?:tokens|chars) truncated…",
        r"\[\.\.\. omitted \d+ of \d+ lines \.\.\.\]",
        r"\AScript running[\s\S]*",
    ),
    decode=_decode,
)
