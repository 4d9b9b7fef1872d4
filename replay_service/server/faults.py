"""Decides which calls fail on purpose."""

import random
from collections.abc import Hashable, Mapping

from cachetools import LRUCache

from replay_service.settings import FaultKind

_REMEMBERED_TURNS = 200_000


class Faults:
    """The nth request for a turn always meets the same fate, and the next gets a new draw: so a retry can succeed."""

    def __init__(self, rates: Mapping[FaultKind, float], seed: int) -> None:
        self._rates = sorted(rates.items())
        self._seed = seed
        self._requests: LRUCache[Hashable, int] = LRUCache(_REMEMBERED_TURNS)

    def draw(self, run: str | None, turn_id: str) -> FaultKind | None:
        key = hash(run), turn_id
        earlier = self._requests.get(key, 0)
        self._requests[key] = earlier + 1
        chance = random.Random(f"{self._seed}/fault/{turn_id}/{earlier}").random()
        for kind, rate in self._rates:
            chance -= rate
            if chance < 0:
                return kind
        return None
