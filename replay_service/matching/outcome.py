"""What matching makes of a request."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from replay_service.library.cues import Cue, Recording
from replay_service.matching.status import Comparison

MissReason = Literal["unknown_task", "exhausted", "side_call", "ambiguous"]
DivergenceKind = Literal["tool_status", "history"]


class Pin(Struct, frozen=True):
    """What the URL or the headers say about a request."""

    instance: str | None = None
    attempt: int | None = None
    run: str | None = None


class Outcome(Struct, kw_only=True):
    key: str  # the instance id, or the hash that stood for it
    turn: int
    recording: Recording | None = None
    cue: Cue | None = None  # its turn is the reply, unless this is a miss
    shifted: bool = False
    miss: MissReason | None = None
    divergence: DivergenceKind | None = None
    left_recording: bool = False  # the last assistant turn is not a recorded one
    results: Sequence[Comparison] = ()
    cause: str = ""  # of the miss or divergence, with no prompt text

    @property
    def name(self) -> str:
        return "miss" if self.miss else "diverged" if self.divergence else "shifted" if self.shifted else "hit"

    def explanation(self) -> str:
        what = f"miss ({self.miss})" if self.miss else f"divergence ({self.divergence})"
        return f"replay {what} for {self.key!r} at turn {self.turn}: {self.cause}"
