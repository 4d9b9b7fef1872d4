"""The names and keys under which calls are looked up. They are lenient, so they find a turn and decide nothing."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from replay_service.agents import ANY_AGENT, profile_of_opening
from replay_service.agents.profile import Profile
from replay_service.errors import UserError
from replay_service.identity import (
    ASSISTANT,
    DATES_AND_IDS,
    SYSTEM,
    TOOL,
    USER,
    History,
    ValuePattern,
    digest,
    digest_of_all,
    masked,
)
from replay_service.memo import Memo
from replay_service.settings import NAMED_FRESH_VALUES, Settings
from replay_service.trajectory import Message

_LONGEST_FOLLOW_UP = 2000  # characters. A longer user message after a reply is mostly a tool's output
_REMEMBERED_MESSAGES = 10_000


def compiled(patterns: Iterable[str], flag: str) -> list[re.Pattern[str]]:
    try:
        return [re.compile(pattern, re.MULTILINE) for pattern in patterns]
    except re.error as error:
        raise UserError(f"{flag} {error.pattern!r} is not a regular expression: {error}") from None


def fingerprint(reply: Message) -> Hashable:
    """What every agent sends back unchanged: the calls' ids and names, else the text."""
    return tuple([(call.id, call.name) for call in reply.calls]) if reply.calls else reply.text.strip()


def hash_key(text: str) -> str:
    return "sha1:" + hashlib.sha1(text.encode(errors="surrogatepass"), usedforsecurity=False).hexdigest()


def first_message_key(messages: Iterable[Message]) -> str:
    """The name under which a log without prompts may stand."""
    return hash_key(next((message.text for message in messages if message.role == "user"), ""))


def text_key(messages: Iterable[Message]) -> str | None:
    """The name of a task that has no id. Users pin these, so they must never change."""
    return hash_key("\n".join(prompts)) if (prompts := ANY_AGENT.prompts_in(messages)) else None


class Marker(NamedTuple):
    """A line that names a task's instance id."""

    name: str
    heading: str | None  # the rest of the line where it is really a heading, as in `# Task: Fix the parser`


class Gist(NamedTuple):
    """What a prompt comes to."""

    text: int  # a digest of its loose text. 0 if the agent added all of it
    attachments: int
    marker: Marker | None
    agent: Profile  # the one that opens a run with such a message


class Keys:
    def __init__(self, settings: Settings) -> None:
        (self._marker,) = compiled([settings.task_pattern], "--task-pattern")
        self._ignored = compiled(settings.ignore, "--ignore")
        own_fresh = compiled([what for what in settings.fresh if what not in NAMED_FRESH_VALUES], "--fresh")
        self._masks = [*map(ValuePattern, own_fresh), *DATES_AND_IDS]
        self._gists: Memo[Gist] = Memo(_REMEMBERED_MESSAGES)

    def masked(self, text: str) -> str:
        """Without dates, ids, and what the user named."""
        for pattern in self._ignored:
            text = pattern.sub("", text)
        return masked(text, self._masks)

    def loose(self, text: str) -> str:
        """Also without white space, and without what any agent adds."""
        text = ANY_AGENT.without_quoted_output(ANY_AGENT.without_volatile(ANY_AGENT.own_text(text)))
        return " ".join(self.masked(text).split())

    def prompts(self, messages: Iterable[Message]) -> list[str]:
        return [prompt for message in messages if message.role == "user" and (prompt := self.loose(message.text))]

    def gist(self, history: History, position: int) -> Gist:
        return self._gists.get(history.identities[position], lambda: self._gist_of(history.message(position)))

    def marker(self, history: History, positions: range) -> Marker | None:
        return next(filter(None, (self.gist(history, n).marker for n in positions if history.roles[n] == USER)), None)

    def agent(self, history: History) -> Profile:
        agents = (self.gist(history, position).agent for position in history.opening()[:3])
        return next((agent for agent in agents if agent is not ANY_AGENT), ANY_AGENT)

    def task_prompts(self, history: History, examples: int = 0) -> list[int]:
        """The positions of the user messages that state the task. It follows the example replies, if there are any."""
        steps = history.steps()[: examples + 1] if examples else [history.opening()]
        prompts = [n for step in steps for n in step if history.roles[n] == USER and self.gist(history, n).text]
        return [position for position in prompts if position in steps[-1]] or prompts

    def opening(self, history: History, examples: int = 0, prompts: Sequence[int] | None = None) -> int:
        """The key of the task's text, and of the examples before it."""
        prompts = self.task_prompts(history, examples) if prompts is None else prompts
        replies = history.with_role(ASSISTANT)[:examples] if examples else []
        return digest_of_all([examples, *(self.gist(history, position).text for position in (*replies, *prompts))])

    def outline(self, history: History, start: int = 0) -> list[int]:
        """From `start` on. It is equal for two requests that differ only in dates, ids and tools' output."""
        roles, first_reply, values = history.roles, len(history.opening()), []
        for position in range(start, len(roles)):
            if (role := roles[position]) == ASSISTANT:
                values.append(history.identities[position])
            elif role != TOOL:
                is_follow_up = position > first_reply and role != SYSTEM
                gist = self._follow_up(history, position) if is_follow_up else self.gist(history, position)
                values += filter(None, (gist.text, gist.attachments))
        return values

    def _follow_up(self, history: History, position: int) -> Gist:
        def read() -> Gist:
            message = history.message(position)
            is_output = len(message.text) > _LONGEST_FOLLOW_UP or ANY_AGENT.is_output_by_its_start(message)
            return Gist(0, 0, None, ANY_AGENT) if is_output else self._gist_of(message)

        return self._gists.get(-history.identities[position], read)

    def _gist_of(self, message: Message) -> Gist:
        text, marker = self.loose(message.text), self._marker_in(message)
        return Gist(
            text=digest([text, marker and marker.name]) if text else 0,  # an id that looks like a date stays
            attachments=digest([item.content for item in message.attachments]) if message.attachments else 0,
            marker=marker,
            agent=profile_of_opening([message]),
        )

    def _marker_in(self, message: Message) -> Marker | None:
        found = self._marker.search(ANY_AGENT.own_text(message.text)) if message.role == "user" else None
        if not found or (name := found[found.lastindex or 0]) in (None, "", "?"):
            return None
        rest = found.string[found.end() :].partition("\n")[0].strip()
        return Marker(name, rest if rest and not any(map(str.isdigit, name)) else None)
