"""Differences as people see them: in an error, on the status page, in the viewer and in a test's failure."""

import re
from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct

from replay_service.agents.profile import Profile
from replay_service.identity import MASK
from replay_service.jsontext import without_surrogates
from replay_service.matching.fresh import would_pass_with
from replay_service.matching.outcome import HANDLE, Difference, Nearest, Texts
from replay_service.secrets import Secrets

MOST_SHOWN = 8  # differences of one call
_AROUND, _DIFFERING = 300, 1200  # characters kept on each side of a difference, and of the difference itself
_QUOTED_BEFORE, _QUOTED = 40, 120  # characters in an error
_LAST_WORD, _FIRST_WORD = re.compile(r"\w{0,30}\Z"), re.compile(r"\w{0,30} ?")


class Excerpt(Struct):
    """One difference, with the words around it."""

    kind: str
    turn: int
    where: str
    before: str  # this and `after` are in both texts
    recorded: str
    sent: str
    after: str | None  # None if the difference is too long, and was cut
    fresh: list[str] = []  # the values of --fresh with which it would be none

    @classmethod
    def of(cls, texts: Texts, secrets: Secrets, agent: Profile | None) -> "Excerpt":
        """With an `agent`, it says which --fresh would help. Secrets go first: half a key would not be found."""
        kind, turn, where, _ = texts.difference
        recorded, sent = secrets.removed(texts.recorded), secrets.removed(texts.sent)
        fresh = []
        if agent and recorded != sent:
            fresh = (
                ["agent"] if where == HANDLE else would_pass_with(recorded, MASK if kind == "stale" else sent, agent)
            )
        start = shared_length(recorded, sent)
        shared_end = shared_length(recorded[start:][::-1], sent[start:][::-1])
        middles = [text[start : len(text) - shared_end] for text in (recorded, sent)]
        # Whole words are easier to read.
        if any(middle[:1].isalnum() for middle in middles) or not all(middles):
            start -= _length_of(_LAST_WORD.search(recorded[max(0, start - 30) : start]))
        if any(middle[-1:].isalnum() for middle in middles):
            shared_end -= _length_of(_FIRST_WORD.match(recorded, len(recorded) - shared_end))
        before, after = recorded[:start], recorded[len(recorded) - shared_end :]
        recorded, sent = (text[start : len(text) - shared_end] for text in (recorded, sent))
        is_cut = max(len(recorded), len(sent)) > _DIFFERING
        return cls(
            kind=kind,
            turn=turn,
            where=without_surrogates(secrets.removed(where)[:200]),
            before="…" * (len(before) > _AROUND) + without_surrogates(before[-_AROUND:]),
            recorded=without_surrogates(recorded[:_DIFFERING]),
            sent=without_surrogates(sent[:_DIFFERING]),
            after=None if is_cut else without_surrogates(after[:_AROUND]) + "…" * (len(after) > _AROUND),
            fresh=fresh,
        )

    def in_words(self) -> str:
        return f"At turn {self.turn}, {self.where} differs ({self.kind}):\n{self.details()}".strip(":\n")

    def details(self) -> str:
        lines = []
        if self.recorded or self.sent:
            lines += [f"  recorded: {self._quoted(self.recorded)}", f"  request:  {self._quoted(self.sent)}"]
        if self.fresh:
            lines.append(f"  If that is new in each run, give {' '.join(f'--fresh {what}' for what in self.fresh)}.")
        return "\n".join(lines)

    def _quoted(self, middle: str) -> str:
        text, start = self.before + middle + (self.after or ""), max(0, len(self.before) - _QUOTED_BEFORE)
        return (
            f"{'…' * bool(start)}{text[start : start + _QUOTED]!r}{'…' * (len(text) > start + _QUOTED)}"
            if text
            else "(nothing)"
        )


class Incident(Struct):
    """A call that missed, diverged or drifted, as `GET /incidents` has it."""

    time: float
    outcome: str
    reason: str
    turn: int
    instance: str
    run: str
    cause: str
    difference: str  # the nearest recording and `differences`, in words
    recording: str | None = None  # the id of the nearest
    differences: list[Excerpt] = []
    more: int = 0  # differences that are not shown


def worth_showing(differences: Sequence[Difference]) -> list[Difference]:
    """A result whose status changed has other text too. Showing it once is enough."""
    failed = {(found.turn, found.where) for found in differences if found.kind == "tool_status"}
    return [found for found in differences if found.kind != "output" or (found.turn, found.where) not in failed]


def in_words(nearest: Nearest, excerpts: Sequence[Excerpt], more: int, secrets: Secrets) -> str:
    recording, call = nearest.recording, nearest.call
    attempt = f", attempt {recording.attempt}" if recording.attempt > 0 else ""
    turn = f", {'a side call before ' if call.kind in ('side', 'route') else ''}turn {call.turn}" if call else ""
    lines = [
        f"Nearest recording: {secrets.removed(recording.name)[:200]!r}{attempt}{turn}.",
        *(each.in_words() for each in excerpts),
    ]
    return "\n".join([*lines, f"And {more} more."] if more else lines)


def shared_length(one: str, other: str) -> int:
    """The number of characters at the start that both texts have."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda last: not other.startswith(one[: last + 1]))


def _length_of(found: re.Match[str] | None) -> int:
    return len(found[0]) if found else 0
