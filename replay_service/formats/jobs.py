"""What a job folder, Harbor's or benchmaker's, says about a log in it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replay_service.formats.logfile import LogError, LogFile
from replay_service.formats.values import dig, number_of, seconds_of, timing_of
from replay_service.trajectory import Trajectory

_TASK_MARKER = re.compile(r"# Task:\s*(?!\?(?:\s|$))\S")


@dataclass(frozen=True)
class Trial:
    logs: Path  # its `agent` folder
    instance_id: str
    reward: float | None = None
    failure: str | None = None  # why it did not run to a verdict
    durations: tuple[float | None, ...] = ()  # of each model call
    marker_wins: bool = False  # benchmaker prefers the id in the prompt

    def describe(self, trajectory: Trajectory) -> Trajectory:
        turns = trajectory.turns
        if len(self.durations) == len(turns) and not trajectory.parent_session:
            turns = tuple(
                replace(turn, timing=turn.timing or timing_of(duration=duration))
                for turn, duration in zip(turns, self.durations, strict=True)
            )
        instance_id = None if self.marker_wins and _has_marker(trajectory) else self.instance_id
        reward = trajectory.reward if self.reward is None else self.reward
        return replace(trajectory, turns=turns, instance_id=instance_id, reward=reward)


def trial_of(log: Path) -> Trial | None:
    """The trial whose `agent` folder holds `log`, at any depth."""
    folder = log.parent.resolve()
    benchmakers = folder.name == "agent" and log.name.startswith("pi-") and ".log" in log.suffixes
    for logs in (folder, *folder.parents):
        if logs.name == "agent" and (trial := _harbor_trial(logs, benchmakers)):
            return trial
    if benchmakers and (instance_id := folder.parent.name.rpartition("__")[0]):
        return Trial(folder, instance_id, marker_wins=True)
    return None


def _harbor_trial(logs: Path, marker_wins: bool) -> Trial | None:
    root, step = logs.parent, None
    if root.parent.name == "steps":
        root, step = root.parent.parent, root.name
    result = _result_in(root)
    if not isinstance(task := dig(result, "task_name"), str):
        return None
    steps = result.get("step_results") if step else None
    outcomes = [item for item in steps if dig(item, "step_name") == step] if isinstance(steps, list) else []
    outcome = outcomes[0] if outcomes else result
    rewards = dig(outcome, "verifier_result", "rewards") or dig(result, "verifier_result", "rewards")
    exception = dig(outcome, "exception_info") or dig(result, "exception_info")
    failure = str(dig(exception, "exception_type") or exception) if exception and not rewards else None
    times = dig(outcome, "agent_result", "metadata", "api_request_times_msec")
    durations = tuple(map(seconds_of, times)) if isinstance(times, list) else ()
    return Trial(logs, task, _reward(rewards), failure, durations, marker_wins)


def _result_in(trial: Path) -> Any:
    file = LogFile(trial / "result.json", lambda warning: None)
    if not file.path.is_file():
        return None
    try:
        return next(file.values(), None)
    except LogError:
        if b'"task_name"' in file.head():
            raise
        return None  # some other program's


def _reward(rewards: Any) -> float | None:
    if not isinstance(rewards, dict):
        return None
    return number_of(next(iter(rewards.values())) if len(rewards) == 1 else rewards.get("reward"))


def _has_marker(trajectory: Trajectory) -> bool:
    _, opening = next(trajectory.requests(), (None, []))
    return any(message.role == "user" and _TASK_MARKER.search(message.text) for message in opening)
