"""The index of all recordings: small keys in memory, the turns on disk behind a cache."""

import threading
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from cachetools import LRUCache

from replay_service.agents.common.reader import Packed
from replay_service.errors import UserError
from replay_service.library.cues import Entry, Recording
from replay_service.library.spool import Spool
from replay_service.library.task import (
    Markers,
    first_message_key,
    hash_key,
    prompt_key,
    prompts_in,
)
from replay_service.settings import DEFAULT_TASK_PATTERN, Settings
from replay_service.trajectory import Conversation, Message, Trajectory, fingerprint

_OBJECT_BYTES_PER_TURN = 1500


@dataclass(frozen=True)
class Selection:
    """Which tasks are served, and how their ids are found."""

    tasks: Sequence[str] = ()
    excluded: Sequence[str] = ()
    pattern: str = DEFAULT_TASK_PATTERN

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(tasks=settings.task, excluded=settings.exclude_task, pattern=settings.task_pattern)

    def admits(self, name: str) -> bool:
        wanted = not self.tasks or any(name == glob or fnmatchcase(name, glob) for glob in self.tasks)
        return wanted and not any(name == glob or fnmatchcase(name, glob) for glob in self.excluded)


class _ReplyIndex:
    """Fingerprint to recordings, in 8 bytes a turn: a dict would take more than all else together.

    A look-up is a scan in C, and only a request that names no task needs one.
    """

    def __init__(self) -> None:
        self._hashes = bytearray()
        self._ends = array("q")

    def append(self, fingerprints: Iterable[Hashable]) -> None:
        """Those of the next recording."""
        self._hashes += array("q", map(hash, fingerprints))
        self._ends.append(len(self._hashes))

    def find(self, key: Hashable) -> Iterator[int]:
        wanted, start = array("q", [hash(key)]), 0
        while (found := self._hashes.find(wanted, start)) >= 0:
            number = bisect_right(self._ends, found)
            yield number
            start = self._ends[number]


class Library:
    def __init__(
        self,
        trajectories: Iterable[Trajectory | Packed],
        selection: Selection = Selection(),
        cache_bytes: int = Settings.cache_bytes,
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
            self._spool.flush()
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

    def _add(self, item: Trajectory | Packed) -> None:
        number = len(self._all)
        if isinstance(item, Packed):
            header, marker, text_key = item.header, None, None
            main_replies = replies = item.fingerprints
        else:
            header, main = item, [turn for turn in item.turns if not turn.side] or item.turns
            first = Conversation.of(main[0].request(()))
            marker = self.markers.find(first.opening) or self.markers.find(first.tail)
            prompts = prompts_in(first.tail)  # not the opening, which may be a demonstration that all tasks share
            text_key = prompt_key(prompts) if prompts else None if item.key else first_message_key(first.opening)
            main_replies = replies = list(map(fingerprint, main))
            if first.assistant_turns or any(turn.side or turn.rewrites for turn in item.turns):
                replies = [*map(fingerprint, item.turns), *self._add_later_openings(item, number)]
        keys = [header.instance_id, marker, header.key, text_key]
        name = next(filter(None, keys))
        for key in set(filter(None, keys)):
            self._by_key.setdefault(key, []).append(number)
        if header.model:
            self.models[header.model] = None
        seed = f"{name}\n{main_replies[0]}\n{len(main_replies)}"
        self._all.append(
            Entry(number, name, hash_key(seed), 0, len(main_replies), header.session, header.parent_session)
        )
        self._by_reply.append(replies)
        self._spool.append(item)

    def _add_later_openings(self, trajectory: Trajectory, number: int) -> list[Hashable]:
        """Returns the fingerprints of the replies that those requests end on, which may be no turn's."""
        requests = trajectory.requests()
        starts = [Conversation.of(r) for i, (turn, r) in enumerate(requests) if turn.side or turn.rewrites or not i]
        for key in {prompt_key(prompts_in(opening)) for opening in {tuple(start.opening) for start in starts}}:
            self._by_later_opening.setdefault(key, []).append(number)
        return [fingerprint(start.last_reply) for start in starts if start.last_reply]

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
