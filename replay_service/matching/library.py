"""The index of all recordings: small keys in memory, the turns on disk behind a cache."""

import threading
from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from cachetools import LRUCache

from replay_service.errors import UserError
from replay_service.matching.recording import Entry, Recording
from replay_service.matching.replies import fingerprint
from replay_service.matching.spool import Spool
from replay_service.matching.task import DEFAULT_TASK_PATTERN, Markers, hash_key, prompt_key, prompts_in
from replay_service.trajectory import Conversation, Message, Trajectory

DEFAULT_CACHE_BYTES = 128 << 20
_BUCKETS = 4096
_OBJECT_BYTES_PER_TURN = 1500


@dataclass(frozen=True)
class Selection:
    """Which tasks are served, and how their ids are found."""

    tasks: Sequence[str] = ()
    excluded: Sequence[str] = ()
    pattern: str = DEFAULT_TASK_PATTERN

    def admits(self, name: str) -> bool:
        wanted = not self.tasks or any(name == glob or fnmatchcase(name, glob) for glob in self.tasks)
        return wanted and not any(name == glob or fnmatchcase(name, glob) for glob in self.excluded)


class _ReplyIndex:
    """Fingerprint to recordings, in 12 bytes a turn: a dict would take more than all else together."""

    def __init__(self) -> None:
        self._buckets = [(array("q"), array("i")) for _ in range(_BUCKETS)]

    def add(self, fingerprints: Iterable[Hashable], number: int) -> None:
        for value in set(map(hash, fingerprints)):
            hashes, numbers = self._buckets[value % _BUCKETS]
            hashes.append(value)
            numbers.append(number)

    def find(self, key: Hashable) -> list[int]:
        value = hash(key)
        return [number for known, number in zip(*self._buckets[value % _BUCKETS], strict=True) if known == value]


class Library:
    def __init__(
        self,
        trajectories: Iterable[Trajectory],
        selection: Selection = Selection(),
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        self.markers = Markers(selection.pattern)
        self.models: dict[str, None] = {}
        self._all: list[Entry] = []
        self._by_key: dict[str, list[int]] = {}
        self._by_later_opening: dict[str, list[int]] = {}
        self._by_id: dict[str, int] = {}
        self._by_reply = _ReplyIndex()
        self._sub_agents: dict[int, list[int]] = {}
        self._lock = threading.Lock()
        self._cache: LRUCache[int, Recording] = LRUCache(cache_bytes, self._size_of)
        self._spool = Spool()
        try:
            for trajectory in trajectories:
                self._add(trajectory)
            self._link_runs()
            self._served = {entry.number for entry in self._all if selection.admits(entry.name)}
            if not self._served:
                raise UserError(
                    f"nothing to serve: --task and --exclude-task leave none of {len(self._all)} recordings"
                )
        except BaseException:
            self.close()
            raise
        self.entries = [entry for entry in self._all if entry.number in self._served]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._spool.close()

    def named(self, key: str) -> list[int]:
        """The recordings under an instance id or a prompt's hash, with those of their sub-agents."""
        numbers = [number for number in self._by_key.get(key, ()) if number in self._served]
        if self._sub_agents:
            return sorted({*numbers, *(sub for number in numbers for sub in self._sub_agents.get(number, ()))})
        return numbers

    def opened_by(self, key: str) -> list[int]:
        """The recordings with a side call or a compacted history that opens with this prompt."""
        return [number for number in self._by_later_opening.get(key, ()) if number in self._served]

    def holding(self, reply: Message) -> list[int]:
        """The recordings that may hold this reply."""
        return [number for number in self._by_reply.find(fingerprint(reply)) if number in self._served]

    def with_id(self, recording_id: str) -> int | None:
        number = self._by_id.get(recording_id)
        return number if number in self._served else None

    def trajectory(self, number: int) -> Trajectory:
        return self._spool.read(number)

    def recording(self, number: int) -> Recording:
        with self._lock:
            recording = self._cache.get(number)
        if recording is None:
            recording = Recording(self._all[number], self._spool.read(number))
            if self._size_of(recording) <= self._cache.maxsize:
                with self._lock:
                    self._cache[number] = recording
        return recording

    def _size_of(self, recording: Recording) -> int:
        return self._spool.size(recording.entry.number) + _OBJECT_BYTES_PER_TURN * recording.entry.turns

    def _add(self, trajectory: Trajectory) -> None:
        number, turns = len(self._all), trajectory.turns
        main = [turn for turn in turns if not turn.side] or turns
        first = Conversation.of(main[0].request(()))
        marker = self.markers.find(first.opening) or self.markers.find(first.tail)
        prompts = prompts_in(first.tail)  # not the opening, which may be a demonstration that all tasks share
        keys = [trajectory.instance_id, marker, trajectory.key, prompt_key(prompts) if prompts else None]
        name = next(filter(None, keys), None) or hash_key(str(fingerprint(main[0])))
        for key in {name, *filter(None, keys)}:
            self._by_key.setdefault(key, []).append(number)
        self._by_reply.add(map(fingerprint, turns), number)
        if first.assistant_turns or any(turn.side or turn.rewrites for turn in turns):
            self._add_later_openings(trajectory, number)
        if trajectory.model:
            self.models[trajectory.model] = None
        seed = f"{name}\n{fingerprint(main[0])}\n{len(turns)}"
        self._all.append(Entry(number, name, seed, 0, len(main), trajectory.session, trajectory.parent_session))
        self._spool.append(trajectory)

    def _add_later_openings(self, trajectory: Trajectory, number: int) -> None:
        requests = trajectory.requests()
        starts = [Conversation.of(r) for i, (turn, r) in enumerate(requests) if turn.side or turn.rewrites or not i]
        for opening in {tuple(start.opening) for start in starts}:
            numbers = self._by_later_opening.setdefault(prompt_key(prompts_in(opening)), [])
            if numbers[-1:] != [number]:
                numbers.append(number)
        own = set(map(fingerprint, trajectory.turns))
        self._by_reply.add({fingerprint(start.last_reply) for start in starts if start.last_reply} - own, number)

    def _link_runs(self) -> None:
        """Number the attempts of each task, and tie each sub-agent's run to the run that started it."""
        by_session = {entry.session: entry for entry in self._all if entry.session and entry.parent_session}
        by_session |= {entry.session: entry for entry in self._all if entry.session and not entry.parent_session}
        roots = [_root_of(entry, by_session) for entry in self._all]
        attempts: Counter[str] = Counter()
        seeds: Counter[str] = Counter()
        for entry, root in zip(self._all, roots, strict=True):
            seeds[entry.id] += 1
            entry.id = hash_key(f"{entry.id}\n{seeds[entry.id]}")[-20:]
            self._by_id[entry.id] = entry.number
            if root is entry:
                entry.attempt = attempts[entry.name]
                attempts[entry.name] += 1
        for entry, root in zip(self._all, roots, strict=True):
            if root is not entry:
                entry.name, entry.attempt, entry.is_sub_agent = root.name, root.attempt, True
                self._sub_agents.setdefault(root.number, []).append(entry.number)


def _root_of(entry: Entry, by_session: dict[str, Entry]) -> Entry:
    root, seen = entry, {entry.number}
    while root.parent_session in by_session:
        root = by_session[root.parent_session]
        if root.number in seen:
            return entry
        seen.add(root.number)
    return root
