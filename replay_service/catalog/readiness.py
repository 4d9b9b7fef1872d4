"""Whether each recording will replay, told before a run."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import Struct

from replay_service import jsontext
from replay_service.catalog.store import Catalog
from replay_service.secrets import shaped_keys
from replay_service.trajectory import Message, Trajectory, Turn

_BLOCKING = ("shared text",)
_PLACES = {"system": "the system prompt", "user": "a user message", "assistant": "a reply", "tool": "a tool's output"}


class Summary(Struct):
    instance_id: str | None
    key: str  # what `--task` and `X-Replay-Instance` take: the id, else a hash of the task text
    attempt: int
    sub_agent: bool
    agent: str | None
    model: str | None
    turns: int  # model calls, side calls included
    side_calls: int
    tool_calls: int
    completion_tokens: int | None
    rebuilt_turns: int
    turns_without_usage: int
    linear: bool
    reward: float | None
    source: str | None
    blocking: list[str]  # the findings that keep it from replaying
    notes: list[str]  # the others
    exposed_keys: list[str]  # their kinds and places
    playable_calls: int = 0  # commands in a reply's text too
    unplayable_calls: dict[str, int] = {}  # by tool
    rewards: dict[str, float] = {}  # by name, where there are several


def summaries(catalog: Catalog) -> Iterator[Summary]:
    attempts = Counter(entry.name for entry in catalog.recordings() if entry.is_attempt)
    sharing: defaultdict[int | None, set[str]] = defaultdict(set)  # the ids that only a pin can tell apart
    for entry in catalog.recordings():
        if entry.is_attempt and entry.has_id and entry.has_prompts and not entry.is_marked:
            sharing[entry.opening].add(entry.name)
    for entry in catalog.recordings():
        trajectory = catalog.trajectory(entry)
        turns = trajectory.turns
        usages = [turn.usage for turn in turns if turn.usage]
        rebuilt = sum(turn.rebuilt for turn in turns)
        exposed = exposed_in(trajectory)
        checks = {
            "missing id": not entry.has_id and entry.turns > 0,
            "duplicate id": attempts[entry.name] > 1 and entry.is_attempt,
            "shared id": entry.shares_id,
            "shared text": entry.is_attempt and entry.has_prompts and len(sharing[entry.opening]) > 1,
            "missing usage": any(not turn.usage and not turn.unread for turn in turns),
            "rebuilt turns": rebuilt > 0,
            "not linear": not trajectory.linear,
            "exposed key": bool(exposed),
        }
        yield Summary(
            instance_id=entry.instance_id,
            key=entry.name,
            attempt=max(entry.attempt, 0),
            sub_agent=entry.is_sub_agent,
            agent=trajectory.agent,
            model=trajectory.model,
            turns=len(turns),
            side_calls=sum(turn.side for turn in turns),
            tool_calls=sum(len(turn.calls) for turn in turns),
            completion_tokens=sum(usage.completion_tokens for usage in usages) if usages else None,
            rebuilt_turns=rebuilt,
            turns_without_usage=len(turns) - len(usages),
            linear=trajectory.linear,
            reward=trajectory.reward,
            rewards=trajectory.rewards,
            source=trajectory.source,
            notes=[finding for finding, found in checks.items() if found and finding not in _BLOCKING],
            blocking=[problem for problem in _BLOCKING if checks[problem]],
            exposed_keys=exposed,
        )


def exposed_in(trajectory: Trajectory) -> list[str]:
    """Such as "a GitHub token in a tool's output at turn 3", and never the key."""
    found: dict[str, int] = {}
    number = 0
    for turn in (*trajectory.turns, Turn((), inputs=trajectory.trailing)):
        places = [(_PLACES[entry.role], entry) for entry in turn.inputs if isinstance(entry, Message)]
        for place, value in (*places, ("a tool's definition", turn.tools), ("a reply", turn.parts)):
            for kind, _ in shaped_keys(jsontext.dumps_struct(value).decode()):
                found.setdefault(f"{kind} in {place}", number)
        number += not turn.side
    return [f"{finding} at turn {number}" for finding, number in found.items()]
