"""One module or folder for each agent or harness: its profile, and the reader of its logs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import reduce
from pathlib import Path
from typing import Any

from replay_service.agents import (
    benchmaker,
    claude_code,
    cline,
    codex,
    gemini_cli,
    harbor,
    mini_swe_agent,
    nemo_gym,
    opencode,
    openhands,
    pi,
    plain_messages,
    qwen_code,
    sharegpt,
    smolagents,
    swe_agent,
    tau_bench,
    terminus,
    verifiers,
)
from replay_service.agents.common.playing import USUAL_TOOLS, Playing, functions_in
from replay_service.agents.profile import LoggedTrial, Profile, ToolStatus
from replay_service.trajectory import Message, Trajectory

# The first that recognises a log or a status takes it, so the loosest patterns come last.
PROFILES = (
    benchmaker.PROFILE,
    nemo_gym.PROFILE,
    tau_bench.PROFILE,
    harbor.PROFILE,
    terminus.PROFILE,
    mini_swe_agent.PROFILE,
    swe_agent.PROFILE,
    gemini_cli.PROFILE,
    qwen_code.PROFILE,
    claude_code.PROFILE,
    codex.PROFILE,
    openhands.PROFILE,
    verifiers.PROFILE,
    pi.PROFILE,
    cline.PROFILE,
    opencode.PROFILE,
    smolagents.PROFILE,
    sharegpt.PROFILE,
    plain_messages.PROFILE,
)
_BY_NAME = {profile.name: profile for profile in PROFILES if not profile.hosts_agents}
_BY_USER_AGENT = [(profile.user_agents, profile) for profile in PROFILES if profile.user_agents]
_STATING_STATUS = [profile for profile in PROFILES if profile.status_readers]
_BY_FILE_TOOL = {tool: [p for p in PROFILES if tool in p.file_tools] for each in PROFILES for tool in each.file_tools}
_SIDE_CALL_DECLARATIONS = [profile.declares_side_call for profile in PROFILES if profile.declares_side_call]


def _status_by_any(result: Message, tool: str) -> ToolStatus | None:
    for profile in _BY_FILE_TOOL.get(tool, _STATING_STATUS):
        if status := profile.status_of(result, tool):
            return status
    return None


def _any_agent() -> Profile:
    merged: dict[str, Any] = {
        field.name: tuple(dict.fromkeys(item for profile in PROFILES for item in getattr(profile, field.name)))
        for field in fields(Profile)
        if field.default == ()
    }
    merged["status_readers"] = (_status_by_any,)
    return Profile(name="unknown", playing=_any_playing(), **merged)


def _any_playing() -> Playing:
    """A tool of a usual name has its usual meaning. Any other is that of the agent that has one so named."""
    each = [profile.playing for profile in PROFILES]
    patterns: dict[str, Any] = {
        name: tuple(dict.fromkeys(pattern for playing in each for pattern in getattr(playing, name)))
        for name in ("own_files", "refusals", "failures", "wrapping", "cuts")
    }
    return Playing(
        tools={name: tool for playing in each for name, tool in playing.tools.items() if name not in USUAL_TOOLS},
        uses_in=functions_in,
        decode=lambda text: reduce(lambda text, playing: playing.decode(text), each, text),
        **patterns,
    )


# For text whose agent is unknown: every agent's patterns.
ANY_AGENT = _any_agent()


# For telling whether such text has changed: no agent's patterns.
NO_AGENT = Profile(name="none")
_MARKED = [(re.compile("|".join(profile.opening_marks)), profile) for profile in PROFILES if profile.opening_marks]


def profile_named(name: str | None) -> Profile:
    return _BY_NAME.get(name or "", ANY_AGENT)


def profile_of_recording(trajectory: Trajectory) -> Profile:
    """By the name that its log gives, else by how its first request opens."""
    return _BY_NAME.get(trajectory.agent or "") or profile_of_opening(trajectory.first_request())


def profile_of_opening(messages: Sequence[Message]) -> Profile:
    texts = [message.text for message in messages[:3]]
    return next((profile for marks, profile in _MARKED if any(map(marks.match, texts))), ANY_AGENT)


def profile_of_request(headers: Mapping[str, str]) -> Profile:
    user_agent = headers.get("user-agent", "")
    for starts, profile in _BY_USER_AGENT:
        if user_agent.startswith(starts):
            return profile
    return ANY_AGENT


def session_of_request(headers: Mapping[str, str]) -> str | None:
    return next(filter(None, map(headers.get, ("x-session-id", *ANY_AGENT.session_headers))), None)


def declares_side_call(headers: Mapping[str, str]) -> bool:
    return any(declares(headers) for declares in _SIDE_CALL_DECLARATIONS)


def trial_of(log: Path) -> LoggedTrial | None:
    """The trial of a job whose folder holds `log`."""
    return next(filter(None, (profile.trial_of(log) for profile in PROFILES if profile.trial_of)), None)
