"""What a Harbor job's folder says about its trials and their logs."""

import glob
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from replay_service.agents.common.harness import Phase, TrialResult, end_of_file
from replay_service.agents.common.values import dig, moment_of, number_of, seconds_of
from replay_service.agents.profile import LoggedTrial
from replay_service.files.records import LogError, quietly

_AGENT_TIMEOUT = "AgentTimeoutError"
_LONGEST_MESSAGE = 600
_LOCAL_SANDBOXES = ("docker", "podman", "apple-container", "singularity", "sbx", "kata", "smol")
_PHASE_OF_EXCEPTION: dict[str, Phase] = {
    "EnvironmentStartTimeoutError": "start",
    "AgentSetupTimeoutError": "start",
    _AGENT_TIMEOUT: "agent",
    "VerifierTimeoutError": "verify",
    "VerifierOutputParseError": "verify",
    "RewardFileNotFoundError": "verify",
    "RewardFileEmptyError": "verify",
}


def results_in(path: Path) -> list[TrialResult]:
    """A job has a `result.json` too, which is no trial's."""
    folder, result = path.parent, result_in(path.parent)
    if not isinstance(task := dig(result, "task_name"), str):
        return []
    exception = result.get("exception_info")
    kind, message = dig(exception, "exception_type") or exception, str(dig(exception, "exception_message") or "")
    if len(message) > _LONGEST_MESSAGE:  # it may quote a command, and only then say what went wrong
        message = f"{message[: _LONGEST_MESSAGE // 3]}…{message[-_LONGEST_MESSAGE * 2 // 3 :]}"
    rewards, sandbox = dig(result, "verifier_result", "rewards"), dig(result, "config", "environment")
    provider = None if dig(sandbox, "import_path") else dig(sandbox, "type")
    return [
        TrialResult(
            id=str(folder),
            instance_id=task,
            folder=folder,
            reward=_reward(rewards),
            rewards=_named(rewards),
            exception=f"{kind}{message and ': '}{message}" if exception else None,
            failed_phase=_PHASE_OF_EXCEPTION.get(str(kind)) or _phase_at_exception(result),
            timed_out=kind == _AGENT_TIMEOUT,
            started=moment_of(result.get("started_at")),
            ended=moment_of(result.get("finished_at")),
            phases=_phases(result),
            task_checksum=str(result.get("task_checksum") or "") or None,
            remote_sandbox=str(provider) if provider and provider not in _LOCAL_SANDBOXES else None,
            verifier_output=end_of_file(folder / "verifier" / "test-stdout.txt"),
            logs=folder / "agent",
        )
    ]


def _span(result: Any, name: str) -> tuple[float | None, float | None]:
    return moment_of(dig(result, name, "started_at")), moment_of(dig(result, name, "finished_at"))


def _phases(result: Any) -> dict[Phase, tuple[float, float]]:
    """The start is the sandbox's and the agent's set-up, as far as the trial got."""
    agent = _span(result, "agent_execution")
    ready = agent[0] or _span(result, "agent_setup")[1] or _span(result, "environment_setup")[1]
    spans: dict[Phase, tuple[float | None, float | None]] = {
        "start": (moment_of(result.get("started_at")) or _span(result, "environment_setup")[0], ready),
        "agent": agent,
        "verify": _span(result, "verifier"),
    }
    return {phase: (start, end) for phase, (start, end) in spans.items() if start and end}


def _phase_at_exception(result: Any) -> Phase | None:
    """The last one that had begun. Harbor goes on to the verifier after some of the agent's errors."""
    if not result.get("exception_info"):
        return None
    moment = moment_of(dig(result, "exception_info", "occurred_at")) or math.inf
    names: dict[str, Phase] = {"verifier": "verify", "agent_execution": "agent", "environment_setup": "start"}
    phase = next((phase for name, phase in names.items() if (_span(result, name)[0] or math.inf) < moment), None)
    return None if phase == "verify" and dig(result, "verifier_result", "rewards") else phase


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
    if not isinstance(task := dig(result, "task_name") or _task_of_unfinished(root), str):
        return None
    steps = dig(result, "step_results") if step else None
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
        rewards=_named(rewards),
        task_set=_task_set(config_of(root, result)),
        failure=failure,
        durations=durations,
        timed_out=dig(exception, "exception_type") == _AGENT_TIMEOUT,
    )


def _task_of_unfinished(trial: Path) -> str | None:
    """Harbor writes `result.json` last. A task may name itself otherwise than its folder, as a finished trial shows."""
    task, (start, _, suffix) = dig(config_of(trial, None), "task"), trial.name.rpartition("__")
    name = dig(task, "name") or Path(str(dig(task, "path") or "")).name
    for other in sorted(trial.parent.glob(f"{glob.escape(start)}__*")) if start else ():
        with suppress(LogError):
            if (result := result_in(other)) and (not name or dig(result, "config", "task") == task):
                return str(dig(result, "task_name") or name or start)
    return str(name or (start if suffix else "")) or None


def config_of(trial: Path, result: Any) -> Any:
    return dig(result, "config") or _value_in(trial / "config.json", b'"task"')


def _task_set(config: Any) -> str:
    source, path = dig(config, "task", "source"), dig(config, "task", "path")
    return str(source or (path and Path(str(path)).parent.name) or "harbor")


def result_in(trial: Path) -> Any:
    return _value_in(trial / "result.json", b'"task_name"')


def _value_in(path: Path, sign: bytes) -> Any:
    """A damaged file is an error if it holds `sign`, which shows that it is Harbor's."""
    file = quietly(path)
    if not path.is_file():
        return None
    try:
        return next(file.values(), None)
    except LogError:
        if sign in file.head():
            raise
        return None  # some other program's


def _named(rewards: Any) -> dict[str, float]:
    named = rewards.items() if isinstance(rewards, dict) else ()
    return {name: number for name, value in named if (number := number_of(value)) is not None}


def _reward(rewards: Any) -> float | None:
    """The one called `reward`, or else the lowest: such a trial passes only if it passes in all."""
    named = _named(rewards)
    return named.get("reward", min(named.values(), default=None))
