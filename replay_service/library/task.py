"""What names a task. Recordings and requests both get their keys here."""

import hashlib
import re
from collections.abc import Iterable, Sequence

from replay_service.agents import ANY_AGENT
from replay_service.errors import UserError
from replay_service.settings import DEFAULT_TASK_PATTERN
from replay_service.trajectory import Message

_COMPARED_CHARACTERS = 20_000

own_text, prompts_in = ANY_AGENT.own_text, ANY_AGENT.prompts_in


def system_text(messages: Iterable[Message]) -> str:
    return "\n".join(message.text for message in messages if message.role == "system")


def hash_key(text: str) -> str:
    return "sha1:" + hashlib.sha1(text.encode(errors="surrogatepass"), usedforsecurity=False).hexdigest()


def prompt_key(prompts: Sequence[str]) -> str:
    return hash_key("\n".join(prompts))


def first_message_key(messages: Iterable[Message]) -> str:
    """benchmaker's key for a prompt without a marker."""
    return hash_key(next((message.text for message in messages if message.role == "user"), ""))


def similarity(first: str, second: str) -> float:
    """The share of their words that two texts have in common. Only equal texts reach 1."""
    if first == second:
        return 1.0
    ours, theirs = set(first[:_COMPARED_CHARACTERS].split()), set(second[:_COMPARED_CHARACTERS].split())
    return len(ours & theirs) / (len(ours | theirs) + 0.01)


class Markers:
    """Finds the line that names a task's instance id."""

    def __init__(self, pattern: str = DEFAULT_TASK_PATTERN) -> None:
        try:
            self._pattern = re.compile(pattern, re.MULTILINE)
        except re.error as error:
            raise UserError(f"--task-pattern is not a regular expression: {error}") from None

    def find(self, messages: Iterable[Message]) -> str | None:
        return found[0] if (found := self._search(messages)) else None

    def heading(self, messages: Iterable[Message]) -> str | None:
        """The rest of the line where the marker is really a heading, as in `# Task: Fix the parser`."""
        found = self._search(messages)
        if found and found[0].isalpha():
            return found[1].string[found[1].end() :].partition("\n")[0].strip() or None
        return None

    def _search(self, messages: Iterable[Message]) -> tuple[str, re.Match[str]] | None:
        for message in messages:
            if message.role != "user":
                continue
            text = message.text
            match = self._pattern.search(own_text(text) if "<" in text or text.startswith('"') else text)
            if match and (name := match[match.lastindex or 0]) not in ("", "?"):
                return name, match
        return None
