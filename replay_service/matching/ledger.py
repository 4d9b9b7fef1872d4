"""A test's account of the recorded calls: each is due once, errors too, and equal ones in their order."""

from collections.abc import Iterator

from replay_service.catalog.records import RecordedCall
from replay_service.catalog.store import Catalog, Found
from replay_service.dialects import DIALECTS


class Ledger:
    def __init__(self, is_exact: bool) -> None:
        self.is_exact = is_exact  # a call that is made more often than recorded is a miss
        self.refusals: list[str] = []  # why each invalid request was refused
        self._played: set[int] = set()
        self._tried: set[int] = set()  # also by a request that differed, which is reported as such

    def note(self, call: RecordedCall, was_played: bool) -> None:
        self._tried.add(call.number)
        if was_played:
            self._played.add(call.number)

    def has_played(self, calls: list[Found]) -> bool:
        return all(found.call.number in self._played for found in calls)

    def due_among(self, equals: list[Found]) -> Found:
        unplayed = [found for found in equals if found.call.number not in self._played] or equals[-1:]
        return min(unplayed, key=lambda found: found.call.number in self._tried)

    def never_made(self, catalog: Catalog) -> Iterator[Found]:
        for recording in catalog.recordings():
            for call in catalog.calls_of(recording):
                if call.number not in self._tried and is_counted(call, catalog):
                    yield Found(call, recording)


def is_counted(call: RecordedCall, catalog: Catalog) -> bool:
    """Not a read or a count of tokens: how often a client polls or asks depends on time and on its caches."""
    if call.kind != "route":
        return call.kind != "end"
    method, _, target = catalog.history(call).history.message(0).text.partition("\n")[0].partition(" ")
    counters = (dialect.counter.route for dialect in DIALECTS if dialect.counter)
    return method == "POST" and not any(route.fullmatch(target.partition("?")[0]) for route in counters)
