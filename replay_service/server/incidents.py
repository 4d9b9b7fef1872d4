"""The latest misses, divergences and drift of all workers, for the status page and the fixture."""

import mmap
import re

import msgspec

from replay_service.jsontext import without_surrogates
from replay_service.matching.outcome import Nearest, shared_length

KEPT = 20
_SLOT_BYTES = 32768
_AROUND, _DIFFERING = 300, 1200  # characters kept on each side of a difference, and of the difference itself
_LAST_WORD, _FIRST_WORD = re.compile(r"\w{0,30}\Z"), re.compile(r"\w{0,30} ?")
_LONGEST = {"instance": 140, "run": 140, "cause": 300, "difference": 1200}  # characters: they fit a slot in any script


class NearestExcerpt(msgspec.Struct):
    """Where the viewer finds the nearest recording, and the words in which the request first differs from it."""

    recording: str  # its id
    turn_index: int | None
    where: str
    before: str  # this and `after` are in both texts
    recorded: str
    sent: str
    after: str | None  # None if the difference is too long, and was cut

    @classmethod
    def of(cls, nearest: Nearest) -> "NearestExcerpt":
        recorded, sent = nearest.recorded, nearest.sent
        start = shared_length(recorded, sent)
        shared_end = shared_length(recorded[start:][::-1], sent[start:][::-1])
        middles = [text[start : len(text) - shared_end] for text in (recorded, sent)]
        # Whole words are easier to read.
        if any(middle[:1].isalnum() for middle in middles) or not all(middles):
            start -= _length_of(_LAST_WORD.search(recorded[:start][-_AROUND:]))
        if any(middle[-1:].isalnum() for middle in middles):
            shared_end -= _length_of(_FIRST_WORD.match(recorded, len(recorded) - shared_end))
        before, after = recorded[:start], recorded[len(recorded) - shared_end :]
        recorded, sent = (text[start : len(text) - shared_end] for text in (recorded, sent))
        is_cut = max(len(recorded), len(sent)) > _DIFFERING
        return cls(
            recording=nearest.recording.id,
            turn_index=nearest.cue.turn_index if nearest.cue else None,
            where=without_surrogates(nearest.where[:200]),
            before="…" * (len(before) > _AROUND) + without_surrogates(before[-_AROUND:]),
            recorded=without_surrogates(recorded[:_DIFFERING]),
            sent=without_surrogates(sent[:_DIFFERING]),
            after=None if is_cut else without_surrogates(after[:_AROUND]) + "…" * (len(after) > _AROUND),
        )


def _length_of(found: re.Match[str] | None) -> int:
    return len(found[0]) if found else 0


class RecentIncident(msgspec.Struct):
    time: float
    outcome: str
    reason: str
    turn: int
    instance: str
    run: str
    cause: str
    difference: str
    nearest: NearestExcerpt | None = None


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
