"""What matching makes of a request."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from replay_service.library.cues import Cue, Kind
from replay_service.library.entries import Entry
from replay_service.matching.status import Comparison
from replay_service.secrets import Secrets
from replay_service.trajectory import Turn

_BEFORE, _AFTER = 40, 80  # characters shown around a difference

MissReason = Literal["unknown_task", "exhausted", "side_call", "ambiguous", "unsupported", "unknown_route"]
DivergenceKind = Literal["tool_status", "history"]
DriftKind = Literal["system", "tools", "model", "task", "output", "choice"]


class Pin(Struct, frozen=True):
    """What the URL or the headers say about a request."""

    instance: str | None = None
    attempt: int | None = None
    run: str | None = None


class Nearest(Struct, frozen=True):
    """The recording that is nearest to a request, and their first difference. It quotes prompts, so no log gets it."""

    recording: Entry
    cue: Cue | None = None
    where: str = ""
    recorded: str = ""
    sent: str = ""

    def without(self, secrets: Secrets) -> "Nearest":
        """Call this before a text is cut: half a key would not be found."""
        where, recorded, sent = map(secrets.removed, (self.where, self.recorded, self.sent))
        return replace(self, where=where, recorded=recorded, sent=sent)

    def in_words(self, secrets: Secrets) -> str:
        attempt = f", attempt {self.recording.attempt}" if self.recording.attempt > 0 else ""
        turn = f", {'a side call before ' if self.cue.kind & Kind.SIDE else ''}turn {self.cue.turn}" if self.cue else ""
        name = f"Nearest recording: {secrets.removed(self.recording.name)[:200]!r}{attempt}{turn}."
        if not self.where:
            return name
        start = max(0, shared_length(self.recorded, self.sent) - _BEFORE)
        then, now = _excerpt(self.recorded, start), _excerpt(self.sent, start)
        return f"{name} The first difference is in {self.where[:200]}:\n  recorded: {then}\n  request:  {now}"


def shared_length(one: str, other: str) -> int:
    """The number of characters at the start that both texts have."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda last: not other.startswith(one[: last + 1]))


def _excerpt(text: str, start: int) -> str:
    stop = start + _BEFORE + _AFTER
    return f"{'…' * bool(start)}{text[start:stop]!r}{'…' * (len(text) > stop)}" if text else "(nothing)"


class Outcome(Struct, kw_only=True):
    key: str  # the instance id, or the hash that stood for it
    turn: int
    recording: Entry | None = None
    cue: Cue | None = None
    reply: Turn | None = None  # None on a miss
    shifted: bool = False
    miss: MissReason | None = None
    divergence: DivergenceKind | None = None
    drift: Sequence[DriftKind] = ()
    left_recording: bool = False  # the history holds a reply that is not a recorded one
    was_dealt: bool = False
    cause: str = ""  # of the miss or divergence, with no prompt text
    results: Callable[[], Sequence[Comparison]] = tuple  # those that follow the last reply, then and now
    nearest: "Callable[[], Nearest | None]" = lambda: None  # it may read much, so call it off the event loop

    @property
    def name(self) -> str:
        return "miss" if self.miss else "diverged" if self.divergence else "shifted" if self.shifted else "hit"

    def missed(self, reason: MissReason, cause: str) -> "Outcome":
        """There is nothing to serve, so it is a miss and no more."""
        self.miss, self.cause, self.reply, self.divergence, self.drift = reason, cause, None, None, ()
        return self
