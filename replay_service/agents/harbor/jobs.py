"""What a Harbor job's folder says about its trials and their logs."""

from pathlib import Path
from typing import Any

from replay_service.agents.common.harness import TrialResult, end_of_file
from replay_service.agents.common.values import dig, moment_of, number_of, seconds_of
from replay_service.agents.profile import LoggedTrial
from replay_service.files.records import LogError, LogFile

_AGENT_TIMEOUT = "AgentTimeoutError"
_LONGEST_MESSAGE = 600


def results_in(path: Path) -> list[TrialResult]:
    """A job has a `result.json` too, which is no trial's."""
    folder, result = path.parent, result_in(path.parent)
    if not isinstance(task := dig(result, "task_name"), str):
        return []
    exception = result.get("exception_info")
    kind, message = dig(exception, "exception_type") or exception, str(dig(exception, "exception_message") or "")
    if len(message) > _LONGEST_MESSAGE:  # it may quote a command, and only then say what went wrong
        message = f"{message[: _LONGEST_MESSAGE // 3]}…{message[-_LONGEST_MESSAGE * 2 // 3 :]}"
    return [
        TrialResult(
            id=str(folder),
            instance_id=task,
            folder=folder,
            reward=_reward(dig(result, "verifier_result", "rewards")),
            exception=f"{kind}{message and ': '}{message}" if exception else None,
            timed_out=kind == _AGENT_TIMEOUT,
            started=moment_of(result.get("started_at")),
            ended=moment_of(result.get("finished_at")),
            verifier_output=end_of_file(folder / "verifier" / "test-stdout.txt"),
            logs=folder / "agent",
        )
    ]


def result_of_log(log: Path) -> TrialResult | None:
    trial = harbor_trial(log)
    return next(iter(results_in(trial.logs.parent / "result.json")), None) if trial else None


def harbor_trial(log: Path) -> LoggedTrial | None:
    """The trial whose `agent` folder holds `log`, at any depth."""
    folder = log.parent.resolve()
    for logs in (folder, *folder.parents):
        if logs.name == "agent" and (trial := _trial_with(logs)):
            return trial
    return None


def _trial_with(logs: Path) -> LoggedTrial | None:
    root, step = logs.parent, None
    if root.parent.name == "steps":
        root, step = root.parent.parent, root.name
    result = result_in(root)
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
    return LoggedTrial(
        logs=logs,
        instance_id=task,
        reward=_reward(rewards),
        failure=failure,
        durations=durations,
        timed_out=dig(exception, "exception_type") == _AGENT_TIMEOUT,
    )


def result_in(trial: Path) -> Any:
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
