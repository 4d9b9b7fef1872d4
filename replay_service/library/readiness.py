"""Whether each recording will replay, told before a run."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from replay_service.library.index import Library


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
    problems: list[str]


def summaries(library: Library) -> Iterator[Summary]:
    attempts = Counter(entry.name for entry in library.entries if not entry.is_sub_agent)
    for entry in library.entries:
        trajectory = library.trajectory(entry.number)
        turns = trajectory.turns
        usages = [turn.usage for turn in turns if turn.usage]
        instance_id = None if entry.name.startswith("sha1:") else entry.name
        rebuilt = sum(turn.rebuilt for turn in turns)
        checks = {
            "missing id": instance_id is None,
            "duplicate id": attempts[entry.name] > 1 and not entry.is_sub_agent,
            "missing usage": len(usages) < len(turns),
            "rebuilt turns": rebuilt > 0,
            "not linear": not trajectory.linear,
        }
        yield Summary(
            instance_id=instance_id,
            key=entry.name,
            attempt=entry.attempt,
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
            source=trajectory.source,
            problems=[problem for problem, found in checks.items() if found],
        )
