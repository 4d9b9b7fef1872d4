"""What matching makes of a request: a recorded turn and one list of differences, or a miss."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from replay_service.catalog.records import RecordedCall, Recording
from replay_service.matching.status import ToolResult
from replay_service.trajectory import Turn

MissReason = Literal["unknown_task", "exhausted", "side_call", "ambiguous", "unsupported", "unknown_route"]
DivergenceKind = Literal["tool_status", "history", "stale"]
DriftKind = Literal["system", "tools", "model", "task", "output", "options", "fields", "choice"]
Kind = DivergenceKind | DriftKind
DIVERGENCES: tuple[DivergenceKind, ...] = get_args(DivergenceKind)
DRIFTS: tuple[DriftKind, ...] = get_args(DriftKind)

# As `Difference.where`
REPLY, PROMPT, HANDLE = "the reply", "a user message", "a handle that the reply quotes"


class Difference(NamedTuple):
    kind: Kind
    turn: int  # the one whose request, reply or results differ
    where: str  # such as "the result of bash"
    step: int | None = None  # of the request's history. None for what is the same at every turn, such as the model


class Texts(Struct, frozen=True):
    """Both sides of a difference. They quote prompts, so no log gets them."""

    difference: Difference
    recorded: str
    sent: str


class Nearest(Struct, frozen=True):
    recording: Recording
    call: RecordedCall | None = None
    texts: Sequence[Texts] = ()


class Outcome(Struct, kw_only=True):
    key: str  # the instance id, or the hash that stood for it
    turn: int
    recording: Recording | None = None
    call: RecordedCall | None = None
    reply: Turn | None = None  # None on a miss
    differences: Sequence[Difference] = ()  # the gravest kind first
    shifted: bool = False
    miss: MissReason | None = None
    cause: str = ""  # of the miss or divergence, with no prompt text
    fresh_values: Sequence[tuple[str, str]] = ()  # that were put into the reply: the old one, and the new
    results: Callable[[], Sequence[ToolResult]] = tuple  # those that follow the last reply, then and now
    # Given some of the differences, it reads their texts. For an unknown task it reads much, so use a thread.
    explain: Callable[[Sequence[Difference]], Nearest | None] = lambda differences: None

    @property
    def divergence(self) -> DivergenceKind | None:
        gravest = self.differences[0].kind if self.differences and not self.miss else None
        return gravest if gravest in DIVERGENCES else None

    @property
    def drift(self) -> list[DriftKind]:
        if self.miss or not self.differences:
            return []
        kinds = {difference.kind for difference in self.differences}
        return [kind for kind in DRIFTS if kind in kinds]

    @property
    def left_recording(self) -> bool:
        """Whether the history holds a reply that is not a recorded one."""
        return any(difference.where == REPLY for difference in self.differences if difference.kind == "history")

    @property
    def is_error(self) -> bool:
        return bool(self.reply and self.call and self.call.is_error)

    @property
    def name(self) -> str:
        if self.miss or self.divergence:
            return "miss" if self.miss else "diverged"
        return "provider_error" if self.is_error else "shifted" if self.shifted else "hit"

    def missed(self, reason: MissReason, cause: str) -> "Outcome":
        """There is nothing to serve, so it is a miss and no more."""
        self.miss, self.cause, self.reply, self.fresh_values = reason, cause, None, ()
        return self
