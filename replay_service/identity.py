"""Digests of messages and histories, and the values that change from run to run.

Digests are xxh3, so they are the same in every process, and the catalog stores them.
"""

import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, count
from typing import Any, NamedTuple

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from replay_service import jsontext
from replay_service.trajectory import Fields, Message, ToolCall

SYSTEM, USER, ASSISTANT, TOOL = b"suat"
ROLE_LETTERS = {"system": SYSTEM, "user": USER, "assistant": ASSISTANT, "tool": TOOL}
_ONLY = {role: bytes(letter == role for letter in range(256)) for role in ROLE_LETTERS.values()}  # for `translate`
MASK = "\u2026"


def digest(value: Any) -> int:
    """Of bytes, or of plain values. It fits a signed 64-bit integer."""
    return xxh3_64_intdigest(value if isinstance(value, bytes) else jsontext.canonical(value)) >> 1


def digest_of_all(digests: Iterable[int]) -> int:
    return digest(array("q", digests).tobytes())


def identity(message: Message, with_ids: bool = True) -> int:
    """Of all but its `fields`."""
    calls = [(with_ids and call.id, call.name, arguments_of(call)) for call in message.calls]
    attached = [(attachment.kind, attachment.content) for attachment in message.attachments]
    return digest(
        (message.role, message.text, calls, attached, (with_ids and message.call_id) or "", bool(message.is_error))
    )


def fields_digest(fields: Fields) -> int:
    return digest(fields) if fields else 0


def arguments_of(call: ToolCall) -> str:
    """Without their spacing and the order of their keys, which most agents change."""
    if call.freeform:
        return jsontext.arguments_text({"input": call.arguments})
    try:
        return jsontext.canonical(jsontext.loads(call.arguments or "{}")).decode()
    except ValueError:
        return call.arguments


class History(Struct, frozen=True):
    """A request's messages by their digests. A message itself is read only where those differ."""

    roles: bytes  # a letter for each
    identities: list[int]
    fields: list[int]
    message: Callable[[int], Message]

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "History":
        roles = bytes([ROLE_LETTERS[message.role] for message in messages])
        return cls(
            roles, list(map(identity, messages)), [fields_digest(m.fields) for m in messages], messages.__getitem__
        )

    def messages(self, positions: Iterable[int], role: int | None = None) -> list[Message]:
        return [self.message(position) for position in positions if role in (None, self.roles[position])]

    def with_role(self, role: int) -> list[int]:
        return list(compress(count(), self.roles.translate(_ONLY[role])))

    def replies(self) -> list[int]:
        """Their identities."""
        return list(compress(self.identities, self.roles.translate(_ONLY[ASSISTANT])))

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
        starts = [0, *self.with_role(ASSISTANT)]
        return list(map(range, starts, [*starts[1:], len(self.roles)]))

    def system_text(self) -> str:
        return "\n".join([self.message(position).text for position in self.with_role(SYSTEM)])

    def part(self, start: int, stop: int | None = None) -> "History":
        span = slice(start, stop)
        return History(self.roles[span], self.identities[span], self.fields[span], lambda n: self.message(start + n))

    def followed_by(self, other: "History") -> "History":
        if not (size := len(self.roles)):
            return other
        return History(
            self.roles + other.roles,
            self.identities + other.identities,
            self.fields + other.fields,
            lambda position: self.message(position) if position < size else other.message(position - size),
        )

    def after(self, messages: Sequence[Message]) -> "History":
        """With `messages` put in front."""
        return History.of(messages).followed_by(self)

    def continued_by(self, added: "History") -> "History":
        """For a request that names the reply before it. Its own system prompt replaces the earlier one."""
        if added.roles[:1] != b"s":
            return self.followed_by(added)
        return added.part(0, 1).followed_by(self.part(int(self.roles[:1] == b"s"))).followed_by(added.part(1))


class ValuePattern(NamedTuple):
    """A kind of value. Where `pattern` has a group, that is the value, and the rest only surrounds it."""

    pattern: re.Pattern[str]
    sign: re.Pattern[str] | None = None  # quicker to look for, and most text holds none

    def find(self, text: str) -> list[str]:
        return [found[found.lastindex or 0] for found in self.pattern.finditer(text)] if self._may_be_in(text) else []

    def replace(self, text: str, new: Callable[[str], str]) -> str:
        def replaced(found: re.Match[str]) -> str:
            start, stop = found.span(found.lastindex or 0)
            return text[found.start() : start] + new(text[start:stop]) + text[stop : found.end()]

        return self.pattern.sub(replaced, text) if self._may_be_in(text) else text

    def _may_be_in(self, text: str) -> bool:
        return self.sign is None or self.sign.search(text) is not None


def masked(text: str, kinds: Iterable[ValuePattern]) -> str:
    for kind in kinds:
        text = kind.replace(text, lambda value: MASK)
    return text


_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6}"
_TIME = r"[012]?\d:[0-5]\d(?::\d\d(?:[.,]\d+)?)?(?: ?[APap][Mm]\b)?(?: ?(?:Z|UTC|GMT)\b|[+-]\d\d:?\d\d)?"
_DATE = (
    r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[/.]\d\d?[/.]\d{4}"
    rf"|{_MONTH}\.? +\d\d?(?:st|nd|rd|th)?(?:,? \d{{4}}| {_TIME}(?: \d{{4}})?)|\d\d?(?:st|nd|rd|th)? {_MONTH},? \d{{4}}"
)
DATES = ValuePattern(
    re.compile(
        rf"(?<![\w:.])(?:(?:{_WEEKDAY},? )?(?:{_DATE})(?:[T ]{_TIME})?(?:,? \(?{_WEEKDAY}\b\)?)?"
        rf"|(?<!\w\[){_TIME})(?!\d)"
    ),
    sign=re.compile(r"\d(?:\d\d\d|:\d\d)"),
)
UUIDS = ValuePattern(
    re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"), sign=re.compile(r"-[0-9a-fA-F]{4}-")
)
# A temporary folder, but not the name of a file in it.
TMP = ValuePattern(
    re.compile(
        r"(?:(?<![\w/])|(?<=\\n))(?:/private)?/(?:tmp|var/tmp|var/folders)"
        r"(?:/[\w.@+=\u2026-]+(?=/)|/tmp\w+|/[\w@+=\u2026-]++(?!\.\w))+"
    ),
    sign=re.compile(r"/(?:tmp|var/folders)/"),
)
_CALL_IDS = ValuePattern(re.compile(r"\b(?:call|toolu)_(?=[a-zA-Z_]*\d)\w+"), sign=re.compile(r"_\w*\d"))
DATES_AND_IDS = (UUIDS, TMP, _CALL_IDS, DATES)
