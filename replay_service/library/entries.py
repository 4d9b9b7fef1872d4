"""What stays in memory of each recording, and which recordings make up one attempt at a task."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count

from msgspec import Struct

from replay_service.agents.profile import Profile
from replay_service.library.task import hash_key


class Entry(Struct, kw_only=True):
    number: int
    name: str  # the instance id, or a hash of the task's text. A sub-agent's run has its parent's
    own_name: str
    alias: str | None  # as `Trajectory.alias`
    id: str  # the same on every replica
    attempt: int = -1
    turns: int  # main turns
    session: str | None
    parent_session: str | None
    profile: Profile
    model: str | None
    reward: float | None
    source: str | None
    scope: str | None
    by_proxy: bool  # it holds its requests exactly, as no log does
    has_prompts: bool
    calls_tools: bool
    cut_short: bool
    lacks: frozenset[str]  # as `Profile.log_lacks`
    is_marked: bool  # its prompt holds its id
    heading: str | None  # the rest of that line, where the id is only its first word
    examples: int = 0  # replies in its first request, which the agent brought along
    task_key: int | None = None
    first_request: int | None = None  # a loose hash, where `by_proxy`
    is_sub_agent: bool = False  # it belongs to the attempt of another recording
    shares_text: bool = False  # a task with another id has the same prompt, and neither prompt holds its id
    family: int = -1  # equal for the recordings of one session of an agent
    place: tuple[int, int] = (0, 0)  # offset and size in the spool
    cues: range | None = None  # None until it is indexed

    @property
    def is_attempt(self) -> bool:
        return self.turns > 0 and not self.is_sub_agent

    @property
    def has_id(self) -> bool:
        return not self.name.startswith("sha1:")

    @property
    def is_unowned(self) -> bool:
        """It has only errors or other routes' calls, and names no task. Any task may ask for it."""
        return not self.turns and not self.has_id


def link_entries(entries: Sequence[Entry]) -> None:
    """Give each its final id, number the attempts of each task, and tie sub-agents to the run that started them."""
    names = {entry.name for entry in entries}
    for entry in entries:
        entry.alias = None if entry.alias in names else entry.alias
    by_session = {entry.session: entry for entry in entries if entry.session and entry.parent_session}
    by_session |= {entry.session: entry for entry in entries if entry.session and not entry.parent_session}
    roots = [_root_of(entry, by_session) for entry in entries]
    seeds: Counter[str] = Counter()
    by_name: defaultdict[str, list[Entry]] = defaultdict(list)
    families: dict[str | int, int] = {}
    for entry, root in zip(entries, roots, strict=True):
        seeds[entry.id] += 1
        entry.id = hash_key(f"{entry.id}\n{seeds[entry.id]}")[-20:]
        is_session = root.scope is not None and root.scope.startswith("session:")
        entry.family = families.setdefault(root.scope or "" if is_session else root.number, root.number)
        if root is entry and entry.turns:
            by_name[entry.name].append(entry)
    for recordings in by_name.values():
        _number_attempts(recordings)
    unmarked = [e for e in entries if e.has_id and e.task_key is not None and not e.is_marked and not e.parent_session]
    ids_by_text = Counter(key for key, _ in {(entry.task_key, entry.name) for entry in unmarked})
    for entry in unmarked:
        entry.shares_text = ids_by_text[entry.task_key] > 1
    for entry, root in zip(entries, roots, strict=True):
        if root is not entry:
            entry.name, entry.attempt, entry.is_sub_agent = root.name, root.attempt, True


def _number_attempts(recordings: Sequence[Entry]) -> None:
    """An application's agents each start a recording of their own. Only the same first request starts an attempt."""
    taken = {entry.attempt for entry in recordings}
    free = (number for number in count() if number not in taken)
    started: set[int] = set()
    attempts: defaultdict[str | None, list[int]] = defaultdict(list)  # those that the proxy recorded, by scope
    repeats: Counter[tuple[str | None, int]] = Counter()
    for entry in recordings:
        if entry.attempt < 0 and entry.first_request is not None:
            repeat = repeats[entry.scope, entry.first_request]
            repeats[entry.scope, entry.first_request] += 1
            if repeat == len(attempts[entry.scope]):
                attempts[entry.scope].append(next(free))
            entry.attempt = attempts[entry.scope][repeat]
        elif entry.attempt < 0:
            entry.attempt = next(free)
        entry.is_sub_agent = entry.attempt in started
        started.add(entry.attempt)


def _root_of(entry: Entry, by_session: dict[str, Entry]) -> Entry:
    root, seen = entry, {entry.number}
    while root.parent_session in by_session:
        root = by_session[root.parent_session]
        if root.number in seen:
            return entry
        seen.add(root.number)
    return root
