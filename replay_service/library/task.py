"""What names a task. Recordings and requests both get their keys here."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache

from replay_service.agents import ANY_AGENT
from replay_service.agents.profile import Profile
from replay_service.errors import UserError
from replay_service.identity import History, Mask, identity, mask_of
from replay_service.memo import Memo
from replay_service.settings import DEFAULT_TASK_PATTERN
from replay_service.trajectory import Message

_REMEMBERED_TEXTS = 256


def fingerprint(reply: Message) -> Hashable:
    """What every agent sends back unchanged: the calls' ids and names, else the text."""
    return tuple([(call.id, call.name) for call in reply.calls]) if reply.calls else reply.text.strip()


def hash_key(text: str) -> str:
    return "sha1:" + hashlib.sha1(text.encode(errors="surrogatepass"), usedforsecurity=False).hexdigest()


def first_message_key(messages: Iterable[Message]) -> str:
    """The key under which a log without prompts may stand."""
    return hash_key(next((message.text for message in messages if message.role == "user"), ""))


def text_key(messages: Iterable[Message]) -> str | None:
    """The name of a task that has no id. Users pin these, so they must never change."""
    prompts = [prompt for message in messages if message.role == "user" and (prompt := _naming_text(message.text))]
    return hash_key("\n".join(prompts)) if prompts else None


@lru_cache(_REMEMBERED_TEXTS)
def _naming_text(text: str) -> str:
    return "".join(ANY_AGENT.prompts_in([Message("user", text)]))


class TaskTexts:
    """A task's text in the form by which it is found: without all that can change from run to run."""

    def __init__(self, ignored: Iterable[str] = ()) -> None:
        self.mask: Mask = mask_of(ignored)
        self._prompt = lru_cache(_REMEMBERED_TEXTS)(self._loose_prompt)
        self._replies: Memo[int] = Memo(10_000)

    def prompts(self, messages: Iterable[Message], profile: Profile) -> list[str]:
        return [prompt for m in messages if m.role == "user" and (prompt := self._prompt(m.text, profile))]

    def key(self, messages: Sequence[Message], profile: Profile, with_attachments: bool = True) -> int:
        """Of the messages up to a task's first turn. Where replies are among them, they are examples, and count."""
        last = max((n for n, message in enumerate(messages) if message.role == "assistant"), default=-1)
        examples = tuple([identity(message, self.mask) for message in messages if message.role == "assistant"])
        task = messages[last + 1 :] if self.prompts(messages[last + 1 :], profile) else messages
        attached = [a for m in task if m.role == "user" for a in m.attachments] if with_attachments else []
        return hash((examples, *self.prompts(task, profile), *attached))

    def loose_reply(self, history: History, position: int) -> int:
        return self._replies.get(history.identities[position], lambda: identity(history.message(position), self.mask))

    def _loose_prompt(self, text: str, profile: Profile) -> str:
        text = profile.without_volatile(profile.own_text(text))
        for pattern in profile.quoted_output:
            text = re.sub(pattern, "", text)
        return " ".join(self.mask(text).split())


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
        if found and not any(map(str.isdigit, found[0])):
            return found[1].string[found[1].end() :].partition("\n")[0].strip() or None
        return None

    def _search(self, messages: Iterable[Message]) -> tuple[str, re.Match[str]] | None:
        for message in messages:
            if message.role != "user":
                continue
            text = message.text
            match = self._pattern.search(ANY_AGENT.own_text(text) if "<" in text or text.startswith('"') else text)
            if match and (name := match[match.lastindex or 0]) not in ("", "?"):
                return name, match
        return None
