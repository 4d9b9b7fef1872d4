"""What names a task. Recordings and requests both get their keys here."""

import hashlib
import re
from collections.abc import Iterable, Sequence

from replay_service.errors import UserError
from replay_service.trajectory import Message

DEFAULT_TASK_PATTERN = r"# Task:\s*(\S+)"

# What agents add to a user's message, and what changes with the directory, the date or the host.
_INJECTED_TAGS = (
    "system-reminder|local-command-caveat|local-command-stdout|ide_opened_file|ide_selection|environment_context"
    "|user_instructions|turn_aborted|recommended_plugins|subagent_notification|system_information"
    "|environment_details|RUNTIME_INFORMATION"
)
_OPENING_TAG = re.compile(f"<({_INJECTED_TAGS})>")
_INJECTED_LINE = re.compile(  # led by a literal, so that the search can skip from line to line
    r"\n(?:\(?Current (?:working )?directory:|Current date(?: and time)?:|Today's date is"
    r"|Attached image\(s\) from tool result:).*"
)
_AGENTS_FILE = "# AGENTS.md instructions"  # Codex
_MACOS_NOTE = re.compile(r"<important>\s*You are on MacOS[^<]{0,400}</important>")  # mini-swe-agent
_TERMINAL_STATE = "\nCurrent terminal state:"  # terminus-2 ends its prompt with a screen that names the host
_COMPARED_CHARACTERS = 20_000


def own_text(text: str) -> str:
    """A user message without what the agent injected, and without opencode's quotes."""
    if text.startswith(_AGENTS_FILE):
        text = text.rpartition("</INSTRUCTIONS>")[2]
    kept, position, unclosed = [], 0, set()
    for tag in _OPENING_TAG.finditer(text):
        if tag.start() < position or tag[1] in unclosed:
            continue
        end = text.find(f"</{tag[1]}>", tag.end())
        if end < 0:
            unclosed.add(tag[1])
        else:
            kept.append(text[position : tag.start()])
            position = end + len(tag[0]) + 1
    text = "".join([*kept, text[position:]]).strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text


def prompts_in(messages: Iterable[Message]) -> list[str]:
    """The user messages as they are compared: the same wherever and whenever the agent runs."""
    texts = (own_text(message.text) for message in messages if message.role == "user")
    texts = (_MACOS_NOTE.sub("", _INJECTED_LINE.sub("", "\n" + text.partition(_TERMINAL_STATE)[0])) for text in texts)
    return [prompt for text in texts if (prompt := " ".join(text.split()))]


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
