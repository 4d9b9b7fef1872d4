"""All loaded recordings: which belong to which task, with their turns on disk behind an index."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple, Self

from replay_service.agents import ANY_AGENT, profile_named, profile_of_recording
from replay_service.agents.common.reader import Packed
from replay_service.agents.profile import Profile
from replay_service.errors import UserError
from replay_service.identity import identity, unmasked
from replay_service.library import stored
from replay_service.library.cues import CueIndex
from replay_service.library.entries import Entry, link_entries
from replay_service.library.indexing import TrajectoryIndexer
from replay_service.library.replies import delegated_prompts
from replay_service.library.spool import Spool
from replay_service.library.tables import ScannedTable
from replay_service.library.task import Markers, TaskTexts, fingerprint, first_message_key, hash_key, text_key
from replay_service.settings import DEFAULT_TASK_PATTERN, Settings
from replay_service.trajectory import Message, Removal, Trajectory, opening_of, tail_of

_REMEMBERED_SCOPES = 4096


@dataclass(frozen=True)
class Selection:
    """Which tasks are served, and how they are told apart."""

    tasks: Sequence[str] = ()
    excluded: Sequence[str] = ()
    pattern: str = DEFAULT_TASK_PATTERN
    ignored: Sequence[str] = ()

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            tasks=settings.task, excluded=settings.exclude_task, pattern=settings.task_pattern, ignored=settings.ignore
        )

    def admits(self, entry: Entry) -> bool:
        def is_among(globs: Sequence[str]) -> bool:
            names = filter(None, (entry.name, entry.alias))
            return any(name == glob or fnmatchcase(name, glob) for name in names for glob in globs)

        return (not self.tasks or is_among(self.tasks)) and not is_among(self.excluded)


class Scope(NamedTuple):
    """Some recordings, and the names under which the index has their cues."""

    recordings: frozenset[int]
    names: tuple[str, ...]


class Library:
    def __init__(self, trajectories: Iterable[Trajectory | Packed], selection: Selection = Selection()) -> None:
        self.markers, self.texts = Markers(selection.pattern), TaskTexts(selection.ignored)
        self.models: dict[str, None] = {}
        self.all: list[Entry] = []  # by number, those that `selection` leaves out too
        self.profiles: dict[Profile, None] = {}
        self.examples: defaultdict[int, set[int]] = defaultdict(set)  # by their number, the last of each set
        self.has_redactions = False
        self.removed: set[Removal] = set()  # how to find what --redact took out
        self.delegated: set[int] = set()  # hashes of the texts that recorded turns handed to sub-agents
        # From an id, a hash of a text or a loose key, to the recordings of that task.
        self._by_key: defaultdict[str | int, list[int]] = defaultdict(list)
        self._by_later_opening: defaultdict[int, list[int]] = defaultdict(list)
        self._by_reply = ScannedTable()
        self._unpackers: dict[int, Callable[[bytes], Trajectory]] = {}
        self._indexing = threading.Lock()
        self._spool = Spool()
        self.cues = CueIndex(self._spool, self.texts.mask)
        self.scope = lru_cache(_REMEMBERED_SCOPES)(self._scope)
        try:
            for trajectory in trajectories:
                self._add(trajectory)
            self.cues.sort()
            link_entries(self.all)
            self.entries = [entry for entry in self.all if entry.is_unowned or selection.admits(entry)]
            if not any(map(selection.admits, self.entries)):
                raise UserError(f"nothing to serve: --task and --exclude-task leave none of {len(self.all)} recordings")
        except BaseException:
            self.close()
            raise
        self.served = frozenset(entry.number for entry in self.entries)
        self._by_id = {entry.id: entry for entry in self.entries}
        self._by_name: defaultdict[str, list[int]] = defaultdict(list)
        for entry in self.entries:
            self._by_name[entry.name].append(entry.number)
            if entry.alias and not entry.is_sub_agent:
                self._by_key[entry.alias].append(entry.number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._spool.close()

    def knows(self, key: str | int) -> bool:
        return key in self._by_key and not self.served.isdisjoint(self._by_key[key])

    def knows_opening(self, key: int) -> bool:
        """Whether a side call or a compacted history opens like this."""
        return key in self._by_later_opening

    def holding(self, reply: Message) -> Scope:
        """The recordings that may have a turn after this reply."""
        numbers = {n for key in (identity(reply, unmasked), fingerprint(reply)) for n in self._by_reply.find(key)}
        return self.scope_of(numbers)

    def with_id(self, recording_id: str) -> Entry | None:
        entry = self._by_id.get(recording_id)
        return entry and self._indexed(entry)

    def trajectory(self, number: int) -> Trajectory:
        entry = self.all[number]
        with self._indexing:
            data, unpack = self._spool.read(*entry.place), self._unpackers.get(number)
        return unpack(data) if unpack else stored.trajectory_in(data)

    def scope_of(self, numbers: Iterable[int], attempt: int | None = None) -> Scope:
        entries = [self.all[number] for number in numbers if number in self.served]
        entries = [self._indexed(e) for e in entries if attempt in (None, e.attempt) or e.attempt < 0]
        return Scope(frozenset(e.number for e in entries), tuple(dict.fromkeys(e.own_name for e in entries)))

    def _scope(self, keys: tuple[str | int, ...], openings: tuple[int, ...] = (), attempt: int | None = None) -> Scope:
        """The recordings of the tasks with these `keys`, and those with a later request that has one of `openings`."""
        numbers = {number for key in keys for number in self._by_key.get(key, ())}
        owners = {self.all[number].name for number in numbers if not self.all[number].is_sub_agent}
        attempts = {(self.all[number].name, self.all[number].attempt) for number in numbers}
        for other in (self.all[number] for name in owners for number in self._by_name.get(name, ())):
            if other.is_sub_agent and (other.name, other.attempt) in attempts:
                numbers.add(other.number)
        numbers.update(number for key in openings for number in self._by_later_opening.get(key, ()))
        return self.scope_of(numbers, attempt)

    def _indexed(self, entry: Entry) -> Entry:
        """A packed recording is indexed when it is first asked for."""
        if entry.cues is None:
            with self._indexing:
                if unpack := self._unpackers.get(entry.number):
                    TrajectoryIndexer(self.cues, self._spool, entry, unpack(self._spool.read(*entry.place))).run()
                    del self._unpackers[entry.number]
        return entry

    def _add(self, item: Trajectory | Packed) -> None:
        header = item.header if isinstance(item, Packed) else item
        self.removed.update(header.removed)
        first = [] if isinstance(item, Packed) else item.first_request()
        opening, tail = opening_of(first), tail_of(first)
        marker = self.markers.find(opening) or self.markers.find(tail)
        # Not the opening's text, which may be an example that all tasks share.
        by_text = text_key(tail) or (None if header.key else first_message_key(opening))
        keys = [key for key in dict.fromkeys([header.instance_id, marker, header.key, by_text]) if key]
        main = [turn for turn in header.turns if not turn.side]
        first_reply = (
            item.fingerprints[0] if isinstance(item, Packed) else fingerprint((main or header.turns)[0].as_message())
        )
        turns = len(item.fingerprints) if isinstance(item, Packed) else len(main)
        profile = profile_of_recording(header) if first else profile_named(header.agent)
        entry = Entry(
            number=len(self.all),
            name=keys[0],
            own_name=keys[0],
            alias=header.alias,
            id=hash_key(f"{keys[0]}\n{first_reply}\n{turns}"),
            attempt=-1 if header.attempt is None else header.attempt,
            turns=turns,
            session=header.session,
            parent_session=header.parent_session,
            profile=profile,
            lacks=profile.log_lacks.union(header.lacks) if header.lacks else profile.log_lacks,
            model=header.model,
            reward=header.reward,
            source=header.source,
            scope=header.scope,
            by_proxy=bool(header.turns) and all(turn.ask for turn in header.turns),
            has_prompts=header.key is None,
            calls_tools=isinstance(item, Packed) or any(turn.calls or turn.tools for turn in main),
            cut_short=header.cut_short,
            is_marked=marker is not None,
            heading=self.markers.heading(opening) if marker else None,
            examples=sum(message.role == "assistant" for message in first),
        )
        self.all.append(entry)
        if header.model:
            self.models[header.model] = None
        for key in keys if turns or entry.has_id else ():
            self._by_key[key].append(entry.number)
        if isinstance(item, Packed):
            entry.place, self._unpackers[entry.number] = (self._spool.append(item.data), len(item.data)), item.unpack
            self._by_reply.append(item.fingerprints)
        else:
            self._index(entry, item, first)

    def _index(self, entry: Entry, trajectory: Trajectory, first: list[Message]) -> None:
        indexer = TrajectoryIndexer(self.cues, self._spool, entry, trajectory)
        indexer.run()
        key_of = (lambda reply: identity(reply, unmasked)) if entry.by_proxy else fingerprint
        self._by_reply.append(map(key_of, indexer.last_replies))
        if not entry.has_prompts:
            return
        self.profiles[entry.profile] = None
        for example in [message for message in first if message.role == "assistant"][-1:]:
            self.examples[entry.examples].add(identity(example, self.texts.mask))
        entry.task_key = self.texts.key(first, entry.profile)
        if entry.turns:
            self._by_key[entry.task_key].append(entry.number)
        for key in {self.texts.key(opening, entry.profile) for opening in indexer.openings.values()} - {
            entry.turns and entry.task_key
        }:
            self._by_later_opening[key].append(entry.number)
        if entry.by_proxy and (trajectory.instance_id or not entry.has_id):
            system = [identity(message, self.texts.mask) for message in first if message.role == "system"]
            entry.first_request = hash((entry.task_key, *system) if entry.profile is ANY_AGENT else entry.task_key)
        self.delegated.update(map(hash, delegated_prompts(trajectory.turns)))
        self.has_redactions = self.has_redactions or indexer.has_redactions
