"""When each part of a rendered reply is due. That is decided for each call, and nothing here waits."""

import random
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

from replay_service.pacing.cache import Rendering
from replay_service.pacing.engine import Work
from replay_service.settings import Settings
from replay_service.trajectory import Timing


class Script(NamedTuple):
    """Step `i` is the rendering's bytes up to `ends[i]`, due `due[i]` seconds after the request."""

    rendering: Rendering
    ends: Sequence[int]
    due: Sequence[float]
    work: Work | None = None  # then an engine says when a step is due, and `due[i]` is added to that

    @property
    def is_whole(self) -> bool:
        return self.ends[-1] == len(self.rendering.body)

    def cut_short(self, share: float) -> "Script":
        """About this share of the steps, which is at most half: never the closing event."""
        if len(self.ends) == 1:
            return self._replace(ends=[len(self.rendering.body) // 2])
        steps = max(1, int(len(self.ends) * share))
        return self._replace(ends=self.ends[:steps], due=self.due[:steps])

    def stalled(self, seconds: float) -> "Script":
        """With a pause before the second half."""
        half = len(self.due) // 2
        return self._replace(due=[*self.due[:half], *(due + seconds for due in self.due[half:])])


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

    def script(self, rendering: Rendering, timing: Timing | None, turn_id: str) -> Script:
        """A step is due with its last token. So a reply that is not streamed arrives when its stream would end."""
        if rendering.gaps_ms:
            due = self._times_after((gap / 1000 for gap in rendering.gaps_ms), turn_id)
        else:
            due = self.token_times(rendering.tokens, timing, turn_id)
            if len(due) != len(rendering.ends):
                due = [due[max(total - 1, 0)] for total in rendering.totals]
        return Script(rendering, rendering.ends, array("d", due))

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
        return self._times_after([first, *[gap] * gaps], turn_id)

    def _times_after(self, waits: Iterable[float], turn_id: str) -> list[float]:
        """When each wait ends, at this speed and with this jitter."""
        draw = random.Random(f"{self.seed}/{turn_id}").random
        return list(accumulate(wait / self.speed * (1 + self.jitter * (2 * draw() - 1)) for wait in waits))
