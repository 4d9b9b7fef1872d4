"""One trial in a report: its verdict against the recorded one, its cause and its timeline."""

from collections.abc import Container
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from replay_service.agents.common.harness import Phase
from replay_service.experiments.calls import Span, Trace, TrialIncident, changes_in, incident_of, is_divergence, is_miss
from replay_service.experiments.report.causes import (
    Cause,
    Symptom,
    changed_rewards,
    error_line,
    explain,
    failed_steps,
    is_edited,
    is_same_reward,
)
from replay_service.experiments.sweep_folder import PASSING_REWARD, Planned, Status, Sweep, Trial

_PLACE = ("concurrency", "number", "instance", "attempt", "run", "directory", "log")
_VERDICT = ("status", "error", "exit_code", "verify_exit_code", "reward", "rewards")


class Rerun(Struct):
    """A later run of an errored trial. It had fewer neighbours, so it counts for no level."""

    status: Status
    error: str | None
    reward: float | None
    directory: str | None


class TrialReport(Struct, kw_only=True):
    concurrency: int
    number: int | None = None
    instance: str
    attempt: int | None
    run: str | None
    status: Status | None = None  # None: calls that no verdict belongs to
    error: str | None = None
    exit_code: int | None = None
    verify_exit_code: int | None = None
    reward: float | None = None
    recorded_reward: float | None = None
    rewards: dict[str, float] = {}  # by name
    recorded_rewards: dict[str, float] = {}
    task_edited: bool = False  # since the recording
    changed: bool | None = None  # None: there is no verdict to compare, recorded or replayed
    cause: Cause | None = None  # of the change
    evidence: str | None = None  # the line that shows the cause
    first_change: TrialIncident | None = None  # the first command whose status or output differed
    cause_change: TrialIncident | None = None  # the command that shows the cause, if it is a later one
    failed_steps: list[TrialIncident] = []  # every command that newly failed, printed an error or had not finished
    agent_error: str | None = None  # its last error line
    verifier_error: str | None = None
    reruns: list[Rerun] = []
    directory: str | None = None
    log: str | None = None
    calls: int
    turns: int
    recorded_turns: int | None
    stopped_short: bool
    misses: int
    divergences: int
    first_miss: TrialIncident | None
    first_divergence: TrialIncident | None
    seconds: float
    timeline: list[Span]
    phases: dict[Phase, tuple[float, float]] = {}  # in seconds into the trial
    offset_seconds: float = 0.0  # of its start, into the level


def row_of_calls(trace: Trace, concurrency: int) -> TrialReport:
    """For calls that no verdict belongs to."""
    last = trace.calls[-1]
    return _row(
        trace,
        trace.lifetime(),
        None,
        concurrency=concurrency,
        instance=last.instance,
        attempt=last.attempt,
        run=last.run,
    )


def row_of_trial(trial: Trial, planned: Planned, sweep: Sweep, harmless: Container[Symptom]) -> TrialReport:
    began = trial.started or min((start for start, _ in trial.phases.values()), default=0)
    row = _row(
        trial.trace,
        trial.lifetime,
        None if trial.calls_shared else planned.recorded_turns,
        **{name: getattr(trial, name) for name in _PLACE + _VERDICT},
        recorded_reward=planned.recorded_reward,
        recorded_rewards=planned.recorded_rewards,
        changed=has_changed(trial, planned, sweep),
        task_edited=is_edited(trial, planned),
        failed_steps=failed_steps(trial),
        phases={
            phase: (round(start - began, 4), round(end - began, 4)) for phase, (start, end) in trial.phases.items()
        },
    )
    if row.changed or (row.changed is None and trial.status != "passed"):
        in_verifier = trial.failed_phase == "verify"
        row.agent_error = (None if in_verifier else trial.exception) or error_line(trial.agent_output)
        row.verifier_error = (trial.exception if in_verifier else None) or error_line(trial.verifier_output)
    if row.changed:
        row.cause, row.evidence, incident = explain(trial, planned, harmless)
        row.cause_change = None if incident and replace(incident, error_line=None) == row.first_change else incident
    return row


def _row(trace: Trace, lifetime: tuple[float, float] | None, recorded_turns: int | None, **fields: Any) -> TrialReport:
    start, end = lifetime or (0.0, 0.0)
    misses, divergences = list(filter(is_miss, trace.calls)), list(filter(is_divergence, trace.calls))
    turns, recorded_turns = trace.turns_served(), trace.recorded_turns() or recorded_turns
    return TrialReport(
        **fields,
        calls=len(trace.calls),
        turns=turns,
        recorded_turns=recorded_turns,
        stopped_short=turns < (recorded_turns or 0),
        misses=len(misses),
        divergences=len(divergences),
        first_miss=incident_of(misses[0]) if misses else None,
        first_divergence=incident_of(divergences[0]) if divergences else None,
        first_change=next(changes_in(trace.calls), None),
        seconds=round(end - start, 4),
        timeline=trace.timeline(start),
    )


def has_changed(trial: Trial, planned: Planned, sweep: Sweep) -> bool | None:
    """An agent's exit status is no verdict on the task, and a verifier's says only whether it passed."""
    recorded = planned.recorded_reward
    if recorded is None or not (sweep.job or sweep.verify):
        return None
    if trial.status == "errored":
        return True
    if trial.reward is None:
        return (trial.status == "passed") != (recorded >= PASSING_REWARD)
    return not is_same_reward(recorded, trial.reward) or bool(changed_rewards(planned.recorded_rewards, trial.rewards))
