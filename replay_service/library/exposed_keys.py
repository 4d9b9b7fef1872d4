"""Finds keys of well-known shapes in a recording. It tells their kind and place, and never the key."""

import re
from collections.abc import Iterable, Iterator

from replay_service.trajectory import Kept, Message, Trajectory, Turn

ADVICE = "revoke it if it is real, and take it out with --redact"

# Each starts with fixed text, which makes the search fast.
_SHAPES = {
    "an Anthropic key": r"sk-ant-[\w-]{20,}",
    "an OpenAI-style key": r"sk-(?!ant-)(?=[\w-]*\d)(?:(?:proj|svcacct|admin|or-v1)-[\w-]{20,}|[A-Za-z0-9]{20,})",
    "a Google key": r"AIza[\w-]{35}",
    "an AWS access key": r"A[KS]IA(?!\w{9}EXAMPLE)[A-Z0-9]{16}\b",
    "a GitHub token": r"g(?:h[pousr]_[A-Za-z0-9]{36,}|ithub_pat_\w{40,})",
    "a GitLab token": r"glpat-[\w-]{20,}",
    "a Hugging Face token": r"hf_[A-Za-z0-9]{34,}",
    "a Slack token": r"xox[abeprs]-\d[\w-]{20,}",
    "a Stripe key": r"sk_live_[A-Za-z0-9]{20,}",
    "an npm token": r"npm_[A-Za-z0-9]{36}",
    "a PyPI token": r"pypi-AgE[\w-]{40,}",
    "a private key": r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:\s|\\[rn])+[\w+/:, -]{20,}",
}
_PATTERNS = {kind: re.compile(shape, re.ASCII) for kind, shape in _SHAPES.items()}
_PLACES = {"system": "the system prompt", "user": "a user message", "assistant": "a reply", "tool": "a tool's output"}


def exposed_in(trajectory: Trajectory) -> list[str]:
    """Such as "a GitHub token in a tool's output at turn 3"."""
    found: dict[str, int] = {}
    number = 0
    for turn in (*trajectory.turns, Turn((), inputs=trajectory.trailing)):
        found = dict.fromkeys(exposed_in_call(turn.inputs, turn), number) | found
        number += not turn.side
    return [f"{finding} at turn {number}" for finding, number in sorted(found.items(), key=lambda item: item[1])]


def exposed_in_call(request: Iterable[Message | Kept], turn: Turn) -> Iterator[str]:
    for message in (*request, turn.as_message(), Message("assistant", turn.reasoning)):
        if isinstance(message, Message):
            texts = message.text, *(c.arguments for c in message.calls), *(a.content for a in message.attachments)
            yield from (f"{kind} in {_PLACES[message.role]}" for kind in _kinds_in("\n".join(texts)))


def _kinds_in(text: str) -> Iterator[str]:
    for kind, pattern in _PATTERNS.items():
        if any(_starts_word(text, match.start()) for match in pattern.finditer(text)):
            yield kind


def _starts_word(text: str, position: int) -> bool:
    before = text[max(0, position - 2) : position]
    return not before[-1:].isalnum() or before in ("\\n", "\\t")
