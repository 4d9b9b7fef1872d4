"""Deals the replies of a request that was recorded several times. It is the only state that matching has."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from replay_service.catalog.store import Found
from replay_service.identity import digest
from replay_service.matching.counts import Counts, CountsUnreachable
from replay_service.matching.finding import narrowed
from replay_service.matching.query import Query
from replay_service.memo import Memo
from replay_service.settings import Settings

_REMEMBERED_SESSIONS = 5000  # one that is forgotten here costs a look-up
_HANG_UP_PASSES = 16
_LEAST_HOLD_SECONDS, _MOST_HOLD_SECONDS = 0.01, 0.25


class Deal(NamedTuple):
    found: Found
    counted: Mapping[int, int] = {}  # what it added to the counts


class Dealer:
    """Each reply has a count, for each run label. A round is over when none of a request's replies is at 0."""

    def __init__(self, counts: Counts, settings: Settings) -> None:
        self.counts, self._hold = counts, _hold_for(settings)
        self._noted: Memo[bool] = Memo(_REMEMBERED_SESSIONS)

    async def deal(self, query: Query, equals: list[Found]) -> Deal:
        """Raises CountsUnreachable, unless there is only one."""
        if len(equals) == 1:
            await self._note(query, equals[0])
            return Deal(equals[0])
        # An agent that hangs up and asks again at once may be here before its reply has been taken back.
        if deal := await self._try(query, equals, may_start_round=not self._hold):
            return deal
        await asyncio.gather(asyncio.sleep(self._hold), _passes_of_the_loop())
        deal = await self._try(query, equals, may_start_round=True)
        assert deal
        return deal

    async def take_back(self, deal: Deal) -> None:
        """The reply did not arrive, so it is dealt again."""
        if deal.counted:
            await self.counts.add({key: -amount for key, amount in deal.counted.items()})

    async def _try(self, query: Query, equals: list[Found], may_start_round: bool) -> Deal | None:
        keys, places = _keys_of(query, equals), range(len(equals))
        lasts = [digest([key]) for key in keys]  # these hold the order in which the replies were last dealt
        families = [_family_key(query, found) for found in equals] if query.session else []
        own = [digest([query.session, key]) for key in keys] if query.session else []
        deal = None

        def choose(counts: Mapping[int, int]) -> Mapping[int, int]:
            nonlocal deal

            def stays(n: int) -> bool:
                """A session stays with its recordings. If it repeats a first request, that is another run's."""
                return counts[families[n]] > 0 and bool(equals[n].call.turn or counts[own[n]] <= 0)

            choices = narrowed(list(places), stays) if families else places
            place = min(choices, key=lambda n: (counts[keys[n]], counts[lasts[n]]))
            rounds = max(0, min(counts[key] for key in keys))
            if rounds and not may_start_round:
                deal = None
                return {}
            counted = dict.fromkeys([keys[place], *families[place : place + 1], *own[place : place + 1]], 1)
            counted[lasts[place]] = max(counts[key] for key in lasts) + 1 - counts[lasts[place]]
            deal = Deal(equals[place], counted)
            # Whole rounds are taken off, so that an attempt that is loaded later has none to make up for.
            changes = Counter(dict.fromkeys(keys, -rounds))
            changes.update(deal.counted)
            return changes

        await self.counts.change([*keys, *lasts, *families, *own], choose)
        return deal

    async def _note(self, query: Query, found: Found) -> None:
        if query.session and not self._noted.find(key := _family_key(query, found)):
            try:
                await self.counts.change([key], lambda counts: {key: 1})
            except CountsUnreachable:
                return  # its next call tries again
            self._noted.get(key, lambda: True)


async def _passes_of_the_loop() -> None:
    """Enough for this worker to act on a hang-up that came before the call, however long it is kept from its core."""
    for _ in range(_HANG_UP_PASSES):
        await asyncio.sleep(0)


def _hold_for(settings: Settings) -> float:
    """How long a busy worker has to notice a hang-up. Time that the first token would wait anyway costs nothing."""
    if settings.engine or settings.timing == "recorded":
        return _LEAST_HOLD_SECONDS
    if not (settings.time_to_first_token or settings.inter_token_time or settings.fault):
        return 0.0  # no reply is ever under way
    earliest = settings.time_to_first_token / 1000 / settings.speed * (1 - settings.jitter)
    return min(max(earliest / 2, _LEAST_HOLD_SECONDS), _MOST_HOLD_SECONDS)


def _keys_of(query: Query, equals: list[Found]) -> list[int]:
    """Made of the calls' content, so they are the same on every replica and after every reload."""
    copies: Counter[tuple[int, int, int]] = Counter()
    scope, keys = digest([query.pin.run, query.pin.attempt]), []
    for call, _ in equals:
        copies[content := (call.task, call.request, call.answer)] += 1
        keys.append(digest([scope, *content, copies[content]]))
    return keys


def _family_key(query: Query, found: Found) -> int:
    return digest([query.pin.run, query.session, found.recording.family])
