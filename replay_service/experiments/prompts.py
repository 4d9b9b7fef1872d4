"""The task as the user gave it, taken out of a recording's first request."""

import re

from replay_service.agents import profile_of_recording
from replay_service.agents.profile import Profile
from replay_service.trajectory import Trajectory, tail_of


def prompt_of(trajectory: Trajectory) -> str | None:
    """None where the log holds only the replies."""
    request = next((request for turn, request in trajectory.requests() if not turn.side), [])
    profile = profile_of_recording(trajectory)
    texts = [_task_in(message.text, profile) for message in tail_of(request) if message.role == "user"]
    return "\n\n".join(filter(None, texts)) or None


def _task_in(message: str, profile: Profile) -> str:
    """An agent that puts its task in a template would wrap it a second time."""
    text = profile.own_text(message)
    for template in profile.task_templates:
        if found := re.match(template, text, re.DOTALL):
            return found[1].strip()
    return profile.without_volatile(text).strip()
