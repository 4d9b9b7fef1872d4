"""The latest misses, divergences and drift of all workers, for the status page and the fixture."""

import mmap

import msgspec

from replay_service.jsontext import without_surrogates

KEPT = 20
_SLOT_BYTES = 8192
_LONGEST = {"instance": 140, "run": 140, "cause": 300, "difference": 1200}  # characters: they fit a slot in any script


class RecentIncident(msgspec.Struct):
    time: float
    outcome: str
    reason: str
    turn: int
    instance: str
    run: str
    cause: str
    difference: str


class Incidents:
    """A ring for each worker in shared memory, so no worker ever waits for another."""

    def __init__(self, workers: int) -> None:
        self._slots = mmap.mmap(-1, workers * KEPT * _SLOT_BYTES)
        self._first_slot = 0
        self._written = 0

    def become_worker(self, worker: int) -> None:
        self._first_slot = worker * KEPT

    def add(self, incident: RecentIncident) -> None:
        texts = {name: without_surrogates(getattr(incident, name)[:most]) for name, most in _LONGEST.items()}
        data = msgspec.msgpack.encode(msgspec.structs.replace(incident, **texts))
        start = (self._first_slot + self._written % KEPT) * _SLOT_BYTES
        self._slots[start : start + 2 + len(data)] = len(data).to_bytes(2) + data
        self._written += 1

    def latest(self) -> list[RecentIncident]:
        found = []
        for start in range(0, len(self._slots), _SLOT_BYTES):
            slot = self._slots[start : start + _SLOT_BYTES]
            try:
                found.append(msgspec.msgpack.decode(slot[2 : 2 + int.from_bytes(slot[:2])], type=RecentIncident))
            except ValueError:  # empty, or being written just now
                continue
        return sorted(found, key=lambda incident: -incident.time)[:KEPT]
