"""The changes to a text that are no difference: what its agent varies, what the user names, and what was redacted."""

import re
from collections.abc import Sequence
from typing import Any

from replay_service.agents import ANY_AGENT, NO_AGENT
from replay_service.agents.profile import Profile
from replay_service.catalog.keys import compiled
from replay_service.identity import MASK, masked
from replay_service.matching.fresh import fresh_kinds
from replay_service.secrets import REDACTED
from replay_service.settings import Settings


class Excuses:
    def __init__(self, settings: Settings, recorded_by: Profile, sent_by: Profile) -> None:
        """A side whose agent is not known is taken for the other's. With no agent known, no profile applies."""
        known = [profile for profile in (recorded_by, sent_by) if profile is not ANY_AGENT] or [NO_AGENT]
        self._agents = known[0], known[-1]
        self._ignored = compiled(settings.ignore, "--ignore")
        self.fresh = fresh_kinds(settings.fresh, known[-1])
        self.fields = {*settings.ignore_field, *known[0].volatile_fields, *known[-1].volatile_fields}

    def remaining(self, recorded: Sequence[str], sent: Sequence[str]) -> tuple[list[str], list[str]]:
        """The texts of some messages, less all that is excused. They are equal if there is no difference."""
        if recorded == sent:
            return list(recorded), list(sent)
        then, now = ([self._without_ignored(text) for text in texts] for texts in self._own_texts(recorded, sent))
        then, now = ([masked(text, self.fresh) for text in texts] for texts in (then, now))
        return then, list(map(with_marks_of, then, now)) + now[len(then) :]

    def _own_texts(self, *sides: Sequence[str]) -> Sequence[Sequence[str]]:
        """Where the agent added something, the space around that goes too, and so does a message that is all added."""
        if self._agents[0] is NO_AGENT:
            return sides
        own = [
            [agent.without_volatile(agent.own_text(text)).strip() for text in texts]
            for agent, texts in zip(self._agents, sides, strict=True)
        ]
        if own == [[text.strip() for text in texts] for texts in sides]:
            return sides
        return [list(filter(None, texts)) for texts in own]

    def _without_ignored(self, text: str) -> str:
        for pattern in self._ignored:
            text = pattern.sub("", text)
        return text


def with_marks_of(recorded: str, sent: str) -> str:
    """`sent` with `[redacted]` wherever `recorded` has it, as far as the two agree."""
    if REDACTED not in recorded:
        return sent
    first, *pieces = recorded.split(REDACTED)
    if not sent.startswith(first):
        return sent
    done, position = [first], len(first)
    for number, piece in enumerate(pieces, 1):
        is_last = number == len(pieces) and sent.endswith(piece, position)
        if (start := len(sent) - len(piece) if is_last else sent.find(piece, position)) < 0:
            # They differ further on. The word in this place is the secret, which no error should show.
            return REDACTED.join([*done, re.sub(r"\A\S*", "", sent[position:])]) + MASK
        done.append(piece)
        position = start + len(piece)
    return REDACTED.join(done) + sent[position:]


def with_names_of(recorded: Any, sent: Any) -> Any:
    """Parsed JSON, in which each name that held a key is the redacted one that `recorded` has for it."""
    if isinstance(recorded, list) and isinstance(sent, list):
        return [*map(with_names_of, recorded, sent), *sent[len(recorded) :]]
    if not (isinstance(recorded, dict) and isinstance(sent, dict)):
        return sent
    for old in [name for name in recorded if REDACTED in name and name not in sent]:
        new = next((name for name in sent if name not in recorded and with_marks_of(old, name) == old), None)
        sent = {old if name == new else name: value for name, value in sent.items()}
    return {name: with_names_of(recorded.get(name), value) for name, value in sent.items()}


def is_same_when_joined(recorded: Sequence[str], sent: Sequence[str]) -> bool:
    """For a source that does not tell where one message ended, nor what white space joined it to the next."""
    sides = [[text.strip() for text in reversed(texts) if text.strip()] for texts in (recorded, sent)]
    while all(sides):
        shorter, longer = sorted(sides, key=lambda side: len(side[-1]))
        if not longer[-1].startswith(shorter[-1]):
            return False
        if rest := longer.pop()[len(shorter.pop()) :].lstrip():
            longer.append(rest)
    return not any(sides)
