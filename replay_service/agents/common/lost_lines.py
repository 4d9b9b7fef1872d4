"""Where a run must end because its log lost a line.

A reply that lost a line must not be served, and neither must the next reply in place of a lost one. So a run ends at a
damaged line, unless what is left of that line, or the lines around it, show that it held no part of a reply.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from replay_service.files.records import LogFile
from replay_service.files.salvage import Damage

ONE_LOST_LINE, ANY_LOST_LINES = Damage({}, may_be_several=False), Damage({}, may_be_several=True)


class LogLine(NamedTuple):
    number: int | None
    record: dict[str, Any]  # of a damaged line, what is left
    damage: Damage | None = None


class Meaning(NamedTuple):
    """What a line is to the conversation. `prompt` also stands for a lost line that undoes or replaces history."""

    role: Literal["prompt", "reply", "result", "other", "unknown"]  # `unknown`: too little is left to tell
    calls: Collection[Any] = ()  # the ids of the tool calls that it makes, or that a result answers
    reply: Hashable = None  # where a reply takes several lines, they share this
    ends_reply: bool = False  # no line of the newest reply can follow
    unread: bool = False  # it holds a reply, but in a kind of line that the reader does not know


OTHER, UNKNOWN, UNREAD_REPLY = Meaning("other"), Meaning("unknown"), Meaning("reply", unread=True)


def lines_of(file: LogFile) -> Iterator[LogLine]:
    """The file's records, and its damaged lines in their places among them."""
    reported = len(file.damaged_lines)
    for record in file.records():
        yield from (LogLine(number, damage.beginning, damage) for number, damage in file.damaged_lines[reported:])
        reported = len(file.damaged_lines)
        yield LogLine(file.line, record)
    yield from (LogLine(number, damage.beginning, damage) for number, damage in file.damaged_lines[reported:])


def worst_of(damaged: Iterable[LogLine]) -> LogLine:
    """One line to stand for several damaged ones, where it is not known which of them is meant."""
    first, *others = damaged
    return LogLine(first.number, {}, ANY_LOST_LINES) if others else first


def before_lost_reply(
    lines: Sequence[LogLine], meaning_of: Callable[[LogLine], Meaning], file: LogFile
) -> Sequence[LogLine]:
    """The lines up to the first reply that may have lost one. Harmless damaged lines are still among them."""
    steps = []
    for position, line in enumerate(lines):
        file.line = line.number
        meaning = meaning_of(line)
        steps.append(_ReadLine(position, meaning, ONE_LOST_LINE if meaning.unread else line.damage))
    found = _first_loss(steps)
    if found is None:
        return lines
    sign, end = found
    if any(step.meaning.role == "reply" for step in steps[end:]):
        file.line = lines[sign].number
        file.warn("a line of a reply may be missing or unreadable here, so the run ends before that reply")
    return lines[:end]


class _ReadLine(NamedTuple):
    position: int
    meaning: Meaning
    damage: Damage | None


@dataclass
class _OpenReply:
    start: int
    key: Hashable  # None: it is one line
    calls: list[Any] = field(default_factory=list)  # those without a result so far
    is_whole: bool = False


def _first_loss(steps: Sequence[_ReadLine]) -> tuple[int, int] | None:
    """The position of the first sign of a loss, and the position at which the run must end."""
    calls = {call for step in steps if step.meaning.role != "result" for call in step.meaning.calls} | {None}
    in_pieces = any(step.meaning.reply is not None for step in steps)
    steps = [step for step in steps if step.meaning.role != "other" or step.meaning.ends_reply]
    reply: _OpenReply | None = None
    before: str | None = None  # the role of the last line that said something
    for index, (position, meaning, damage) in enumerate(steps):
        if damage and meaning.role not in ("result", "other"):
            gap = _Gap(meaning.role, damage, before, reply, steps[index + 1 :])
            if not gap.is_harmless(in_pieces):
                return position, reply.start if reply and gap.may_be_part_of(reply) else position
        elif meaning.role == "reply":
            if reply is None or meaning.reply is None or meaning.reply != reply.key:
                reply = _OpenReply(position, meaning.reply)
            reply.calls += [call for call in meaning.calls if call not in reply.calls]
            reply.is_whole = meaning.reply is None
        elif meaning.role == "result" and not damage:
            if before and not calls.issuperset(meaning.calls):  # with nothing before it, the log starts in mid-run
                return position, reply.start if reply and not reply.is_whole else position
            if reply:
                reply.calls = [call for call in reply.calls if call not in meaning.calls]
        if reply and (meaning.ends_reply or meaning.role == "prompt"):
            reply.is_whole = True
        if meaning.role in ("prompt", "reply", "result"):
            before = meaning.role
    return None


class _Gap:
    """A damaged line, with what lies around it."""

    def __init__(
        self, role: str, damage: Damage, before: str | None, reply: _OpenReply | None, rest: Sequence[_ReadLine]
    ):
        self._role, self._is_one_line, self._before, self._reply = role, not damage.may_be_several, before, reply
        said = [step.meaning for step in rest if step.meaning.role != "other"]
        self._after = said[0].role if said else None
        key = reply.key if reply else None
        self._reply_goes_on = key is not None and any(meaning.reply == key for meaning in said)
        count = next((n for n, meaning in enumerate(said) if meaning.role != "result"), len(said))
        self._run_goes_on = count < len(said)
        answered = {call for meaning in said[:count] for call in meaning.calls}
        waiting = set(reply.calls if reply else ())
        self._has_stray_result, self._lacks_a_result = bool(answered - waiting), bool(waiting - answered)

    def is_harmless(self, in_pieces: bool) -> bool:
        if self._role == "prompt":
            return self._reply is None
        if self._before is None and self._after == "prompt":
            return self._is_one_line
        if self._role == "reply" or self._reply_goes_on or self._has_stray_result:
            return False
        if self._after == "result":  # no new reply can lie between a call and its result, but a further call can
            return not in_pieces or (self._is_one_line and (self._run_goes_on or self._before == "result"))
        if self._after == "reply" and self._is_one_line:  # it was the missing result, or no reply fits here
            return self._lacks_a_result or (not in_pieces and self._before in ("prompt", "result"))
        return False

    def may_be_part_of(self, reply: _OpenReply) -> bool:
        if self._reply_goes_on:
            return True
        if reply.is_whole or self._role == "prompt":
            return False
        return self._before == "reply" or self._has_stray_result or not self._is_one_line
