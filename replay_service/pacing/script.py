"""A reply as bytes with deadlines. Pure: nothing here waits."""

import random
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import NamedTuple, Self

from replay_service.dialects.base import Event
from replay_service.dialects.rendering import EVENTS_TYPE, Rendered
from replay_service.settings import Settings
from replay_service.trajectory import Timing


@dataclass(frozen=True)
class Pace:
    first_token: float = 0.0  # seconds
    inter_token: float = 0.0
    recorded: bool = False
    speed: float = 1.0
    jitter: float = 0.0
    seed: int = 0

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            first_token=settings.time_to_first_token / 1000,
            inter_token=settings.inter_token_time / 1000,
            recorded=settings.timing == "recorded",
            speed=settings.speed,
            jitter=settings.jitter,
            seed=settings.seed,
        )

    def token_times(self, tokens: int, timing: Timing | None, turn_id: str) -> list[float]:
        """When each token is due, in seconds from the request. A reply with no token still has one time."""
        gaps = max(tokens - 1, 0)
        first, gap = self.first_token, self.inter_token
        if self.recorded and timing:
            first = first if timing.first_token is None else timing.first_token
            if timing.duration is not None:
                first = min(first, timing.duration) if gaps else timing.duration
                gap = (timing.duration - first) / max(gaps, 1)
        if not self.jitter:
            first, gap = first / self.speed, gap / self.speed
            return [first + index * gap for index in range(gaps + 1)] if gap else [first] * (gaps + 1)
        return self.times_after([first, *[gap] * gaps], turn_id)

    def times_after(self, waits: Iterable[float], turn_id: str) -> list[float]:
        """When each wait ends, at this speed and with this jitter."""
        draw = random.Random(f"{self.seed}/{turn_id}").random
        return list(accumulate(wait / self.speed * (1 + self.jitter * (2 * draw() - 1)) for wait in waits))


class Script(NamedTuple):
    """Step `i` is the bytes of `body` up to `ends[i]`, due `due[i]` seconds after the request."""

    body: bytes
    ends: Sequence[int]
    due: Sequence[float]
    tokens: int
    streamed: bool = True
    content_type: str = EVENTS_TYPE
    status: int = 200

    @property
    def size(self) -> int:
        return len(self.body) + 16 * len(self.ends) + 500

    def cut_short(self, share: float) -> "Script":
        """About this share of the steps, which is at most half: never the closing event."""
        if len(self.ends) == 1:
            return self._replace(ends=[len(self.body) // 2])
        steps = max(1, int(len(self.ends) * share))
        return self._replace(ends=self.ends[:steps], due=self.due[:steps])

    def stalled(self, seconds: float) -> "Script":
        """With a pause before the second half."""
        half = len(self.due) // 2
        return self._replace(due=[*self.due[:half], *(due + seconds for due in self.due[half:])])


def streamed(events: Iterable[Event], pace: Pace, timing: Timing | None, turn_id: str) -> Script:
    """An event with no token goes out with the next token, or with the last."""
    encoded, counts = zip((b"", 0), *events, strict=True)  # a stream may have no event
    ends, totals = array("q", compress(accumulate(map(len, encoded)), counts)), list(accumulate(filter(None, counts)))
    body, tokens = b"".join(encoded), totals[-1] if totals else 0
    ends[-1:] = array("q", [len(body)])
    times = pace.token_times(tokens, timing, turn_id)
    due = [times[total - 1] for total in totals] if 0 < len(totals) < tokens else times
    return Script(body, ends, array("d", due), tokens)


def script_of(rendered: Rendered, pace: Pace, timing: Timing | None, turn_id: str) -> Script:
    if rendered.gaps_ms:
        events, counts = zip(*rendered.events, strict=True)
        due = pace.times_after((gap / 1000 for gap in rendered.gaps_ms), turn_id)
        script = Script(b"".join(events), array("q", accumulate(map(len, events))), array("d", due), sum(counts))
    elif rendered.streamed:
        script = streamed(rendered.events, pace, timing, turn_id)
    else:  # it arrives when its last token would
        ((body, tokens),) = rendered.events
        script = Script(body, [len(body)], pace.token_times(tokens, timing, turn_id)[-1:], tokens)
    return script._replace(streamed=rendered.streamed, content_type=rendered.content_type, status=rendered.status)
