"""When two messages are the same. The loader, the recorder and the matcher all ask here.

Identities and digests are Python's own hashes. They hold within one process and its forks, and are never stored.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from replay_service import jsontext
from replay_service.errors import UserError
from replay_service.trajectory import Message, ToolCall

Mask = Callable[[str], str]

SYSTEM, USER, ASSISTANT, TOOL = b"suat"
ROLE_LETTERS = {"system": SYSTEM, "user": USER, "assistant": ASSISTANT, "tool": TOOL}
_MASKED = "\u2026"

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6}"
_TIME = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[APap][Mm]\b)?(?: ?(?:Z|UTC|GMT)\b|[+-]\d\d:?\d\d)?"
_DATE = (
    r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[/.]\d\d?[/.]\d{4}"
    rf"|{_MONTH}\.? +\d\d?(?:st|nd|rd|th)?(?:,? \d{{4}}| {_TIME}(?: \d{{4}})?)|\d\d?(?:st|nd|rd|th)? {_MONTH},? \d{{4}}"
)
# Each pattern has something cheap to look for first, since most text holds none of it.
_VOLATILE = [
    (re.compile(r"-[0-9a-fA-F]{4}-"), re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")),
    # A temporary folder, but not the name of a file in it.
    (
        re.compile(r"/(?:tmp|var/folders)/"),
        re.compile(
            r"(?<![\w/])(?:/private)?/(?:tmp|var/tmp|var/folders)/(?:[\w.@+=\u2026-]+/)*(?:tmp[\w.]*|[\w@+=\u2026-]++(?!\.\w))?"
        ),
    ),
    (re.compile(r"(?:call|toolu)_"), re.compile(r"\b(?:call|toolu)_(?=[a-zA-Z_]*\d)\w+")),
    (
        re.compile(r"\d(?:\d\d\d|:\d\d)"),
        re.compile(
            rf"(?<![\w:.])(?:(?:{_WEEKDAY},? )?(?:{_DATE})(?:[T ]{_TIME})?(?:,? \(?{_WEEKDAY}\b\)?)?|{_TIME})(?!\d)"
        ),
    ),
]


def identity(message: Message, mask: Mask | None = None) -> int:
    """Role, text, calls with their parsed arguments, and attachments.

    With a `mask` it is the loose form: all text goes through the mask, and call ids do not count.
    """
    if mask is None:
        if message.role != "assistant":
            return hash((message.role, message.text, message.call_id or "", message.attachments))
        digest = hash((message.text.strip(), message.attachments))
        for call in message.calls:
            digest = hash((digest, call.id, call.name, arguments_of(call)))
        return digest
    digest = hash((message.role, mask(message.text).strip()))
    for call in message.calls:
        digest = hash((digest, "call", call.name, mask(arguments_of(call))))
    for attached in message.attachments:
        digest = hash((digest, attached.kind, mask(attached.content)))
    return digest


def unmasked(text: str) -> str:
    """The mask that leaves out call ids alone."""
    return text


def arguments_of(call: ToolCall) -> str:
    """As most agents serialise them anew, the spelling does not count."""
    return jsontext.arguments_text({"input": call.arguments}) if call.freeform else _canonical(call.arguments)


@lru_cache(maxsize=256)
def _canonical(arguments: str) -> str:
    try:
        return jsontext.canonical(jsontext.loads(arguments or "{}")).decode()
    except ValueError:
        return arguments


def mask_of(ignored: Iterable[str] = ()) -> Mask:
    """Hides what changes from run to run: `ignored` patterns, UUIDs, temporary paths, call ids, dates and times."""
    try:
        patterns = [re.compile(pattern, re.MULTILINE) for pattern in ignored]
    except re.error as error:
        raise UserError(f"--ignore {error.pattern!r} is not a regular expression: {error}") from None

    def mask(text: str) -> str:
        for pattern in patterns:
            text = pattern.sub("", text)
        for sign, pattern in _VOLATILE:
            if sign.search(text):
                text = pattern.sub(_MASKED, text)
        return text

    return mask


def chained(digest: int, value: int) -> int:
    return hash((digest, value))


class Digests(Struct, frozen=True, gc=False):
    """What a history comes to. Each can be extended message by message."""

    messages: int = 0  # all but system messages
    replies: int = 0
    system: int = 0
    tail: int = 0  # the messages after the last reply
    reply_count: int = 0

    def extended(self, roles: Iterable[int], identities: Iterable[int]) -> "Digests":
        """`chained`, written out: this runs for every message of every request."""
        messages, replies, system, tail, count = astuple(self)
        for role, value in zip(roles, identities, strict=True):
            if role == SYSTEM:
                system = hash((system, value))
                continue
            messages = hash((messages, value))
            if role == ASSISTANT:
                replies, tail, count = hash((replies, value)), 0, count + 1
            else:
                tail = hash((tail, value))
        return Digests(messages, replies, system, tail, count)


class History(NamedTuple):
    """A request's messages by their identities. A message itself is fetched only where those differ."""

    roles: bytes  # a letter for each
    identities: Sequence[int]
    message: Callable[[int], Message]

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "History":
        roles = bytes([ROLE_LETTERS[message.role] for message in messages])
        return cls(roles, list(map(identity, messages)), messages.__getitem__)

    def digests(self) -> Digests:
        return Digests().extended(self.roles, self.identities)

    def digests_around_replies(self) -> tuple[list[int], list[int]]:
        """For each reply, the digest of the messages before it, and of those with it."""
        before, after, digest = [], [], 0
        for role, value in zip(self.roles, self.identities, strict=True):
            if role == ASSISTANT:
                before.append(digest)
            if role != SYSTEM:
                digest = chained(digest, value)
            if role == ASSISTANT:
                after.append(digest)
        return before, after

    def messages(self, positions: Iterable[int], role: int | None = None) -> list[Message]:
        return [self.message(position) for position in positions if role in (None, self.roles[position])]

    def opening(self) -> range:
        """The positions before the first reply."""
        return range(len(self.roles.partition(b"a")[0]))

    def tail(self) -> range:
        """The positions after the last reply."""
        return range(self.roles.rfind(b"a") + 1, len(self.roles))

    def last_reply(self) -> Message | None:
        return self.message(position) if (position := self.roles.rfind(b"a")) >= 0 else None

    def steps(self) -> list[range]:
        """The opening, and then each reply with what follows it."""
        starts = [0, *(position for position, role in enumerate(self.roles) if role == ASSISTANT)]
        return list(map(range, starts, [*starts[1:], len(self.roles)]))

    def system_text(self) -> str:
        return "\n".join([self.message(position).text for position, role in enumerate(self.roles) if role == SYSTEM])

    def up_to(self, stop: int) -> "History":
        return History(self.roles[:stop], self.identities[:stop], self.message)

    def after(self, messages: Sequence[Message]) -> "History":
        """With `messages` put in front."""
        first, count = History.of(messages), len(messages)

        def message(position: int) -> Message:
            return messages[position] if position < count else self.message(position - count)

        return History(first.roles + self.roles, [*first.identities, *self.identities], message)

    def continued_by(self, added: "History") -> "History":
        """For a request that names the reply before it. Its own system prompt replaces the earlier one."""
        new_system = int(added.roles[:1] == b"s")
        skipped = int(new_system and self.roles[:1] == b"s")
        known = new_system + len(self.roles) - skipped

        def message(position: int) -> Message:
            if new_system <= position < known:
                return self.message(position - new_system + skipped)
            return added.message(position if position < new_system else position - known + new_system)

        return History(
            added.roles[:new_system] + self.roles[skipped:] + added.roles[new_system:],
            [*added.identities[:new_system], *self.identities[skipped:], *added.identities[new_system:]],
            message,
        )
