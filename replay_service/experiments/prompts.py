"""The task as the user gave it, taken out of a recording's first request."""

import re

from replay_service.matching.task import own_text, prompts_in
from replay_service.trajectory import Conversation, Message, Trajectory

# Agents that put the task in a template would wrap it a second time.
_TEMPLATES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"\APlease solve this issue: (.*)\n\nYou can execute bash commands and edit files",  # mini-swe-agent
        r"\A<pr_description>\nConsider the following PR description:\n(.*)\n</pr_description>",  # its SWE-bench form
        r"\A<uploaded_files>.*?<pr_description>\n(.*)\n</pr_description>",  # SWE-agent
        r"\AYou are an AI assistant.*?\nTask Description:\n(.*)\nCurrent terminal state:",  # terminus-2
    )
]


def prompt_of(trajectory: Trajectory) -> str | None:
    """None where the log holds only the replies."""
    request = next((request for turn, request in trajectory.requests() if not turn.side), [])
    texts = [_task_in(message.text) for message in Conversation.of(request).tail if message.role == "user"]
    return "\n\n".join(filter(None, texts)) or None


def _task_in(message: str) -> str:
    text = own_text(message)
    for template in _TEMPLATES:
        if found := template.match(text):
            return found[1].strip()
    return "\n".join(line for line in text.split("\n") if not _is_injected(line)).strip()


def _is_injected(line: str) -> bool:
    return bool(own_text(line)) and not prompts_in([Message("user", line)]) and any(map(str.isalpha, line))
