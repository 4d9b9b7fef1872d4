"""The latest misses, divergences and drift of all workers, for the status page and the fixture."""

import mmap

import msgspec

from replay_service.jsontext import without_surrogates
from replay_service.matching.explaining import Incident

KEPT = 20  # misses and divergences, and as many with only drift, which is common and must not push the others out
_SLOT_BYTES = 1 << 17  # enough for the longest texts in any script. Only the pages that are written take memory
_LONGEST = {"instance": 140, "run": 140, "cause": 300, "difference": 5000}


class Incidents:
    """Two rings for each worker in shared memory, so no worker ever waits for another."""

    def __init__(self, workers: int) -> None:
        self._slots = mmap.mmap(-1, 2 * workers * KEPT * _SLOT_BYTES)
        self._worker = 0
        self._written = [0, 0]

    def become_worker(self, worker: int) -> None:
        self._worker = worker

    def add(self, incident: Incident) -> None:
        texts = {name: without_surrogates(getattr(incident, name)[:most]) for name, most in _LONGEST.items()}
        data, ring = msgspec.msgpack.encode(msgspec.structs.replace(incident, **texts)), incident.outcome == "drift"
        start = ((2 * self._worker + ring) * KEPT + self._written[ring] % KEPT) * _SLOT_BYTES
        self._slots[start : start + 4 + len(data)] = len(data).to_bytes(4) + data
        self._written[ring] += 1

    def latest(self) -> list[Incident]:
        """The newest first."""
        found = []
        for start in range(0, len(self._slots), _SLOT_BYTES):
            size = int.from_bytes(self._slots[start : start + 4])
            try:
                found.append(msgspec.msgpack.decode(self._slots[start + 4 : start + 4 + size], type=Incident))
            except ValueError:  # empty, or being written just now
                continue
        found.sort(key=lambda incident: -incident.time)
        rings = ([each for each in found if (each.outcome == "drift") == is_drift][:KEPT] for is_drift in (False, True))
        return sorted((incident for ring in rings for incident in ring), key=lambda incident: -incident.time)
