"""A report in words: its table, its headline, and the conditions that fail a CI job."""

import math
from collections import Counter
from collections.abc import Collection, Iterable

from replay_service.experiments.calls import TrialIncident
from replay_service.experiments.report.causes import IN_WORDS, Cause, changed_rewards, is_same_reward
from replay_service.experiments.report.figures import Level, Report, Slowdown, TaskReport
from replay_service.experiments.report.rows import TrialReport
from replay_service.experiments.statistics import is_beyond_chance
from replay_service.experiments.sweep_folder import Condition
from replay_service.process.guarded import COULD_NOT_START

NOT_CHECKED = "not checked"
_FLAT = 1.1  # a smaller gain in throughput is none
PHASE_IN_WORDS = {"start": "the start", "agent": "the agent's run", "verify": "the verifier"}
_NO_CALLS = (
    "no trial made a model call. Check in the trials' logs that the agent starts, that it takes its base URL and key "
    "from OPENAI_BASE_URL and OPENAI_API_KEY or their like and not from a file or a login, and that it can reach this "
    "machine (--reachable-host)"
)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 0.9995:
        return f"{seconds * 1000:.{int(seconds < 0.00995)}f} ms"
    return f"{seconds:.2f} s"


def percent(share: float | None) -> str:
    """Never rounded to all or nothing."""
    if share is None:
        return "-"
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}"


def interval(bounds: tuple[float, float] | None) -> str:
    return "-" if bounds is None else f"{math.floor(bounds[0] * 100)}-{math.ceil(bounds[1] * 100)}%"


def tables(report: Report) -> dict[str, list[dict[str, str]]]:
    """In each, a row for each level, with its cells by their column. None is wider than 100 characters."""
    found = {
        "levels": [_verdict_cells(level, is_compared(report), report.source == "sweep") for level in report.levels],
        "times": list(map(_time_cells, report.levels)),
    }
    if any(level.host.samples for level in report.levels):
        found["host"] = list(map(_host_cells, report.levels))
    return found


def _verdict_cells(level: Level, with_changes: bool, with_verdicts: bool) -> dict[str, str]:
    is_unchecked = level.tool_results and not level.statuses_checked and not level.divergences
    changes = {"CHANGED": f"{level.changed or 0}/{level.compared}", "CHANGED CI": interval(level.changed_interval)}
    return {
        "CONCURRENCY": str(level.concurrency),
        **(changes if with_changes else {}),
        "ACCURACY": percent(level.accuracy),
        "PASS/TOTAL": f"{'-' if level.passed is None else level.passed}/{level.total}",
        "MISSES": str(level.misses),
        "DIVERG": NOT_CHECKED if is_unchecked else str(level.divergences),
        "ERRORED": str(level.errored),
        **({"ACCURACY CI": interval(level.accuracy_interval)} if with_verdicts else {}),
    }


def _time_cells(level: Level) -> dict[str, str]:
    return {
        "CONCURRENCY": str(level.concurrency),
        "TRIALS/MIN": rate(level.trials_per_minute),
        **{f"{phase.upper()} P50": duration(times.p50_seconds) for phase, times in level.phases.items()},
        "SANDBOX P50": duration(level.sandbox_p50_seconds),
        "SANDBOX P95": duration(level.sandbox_p95_seconds),
        "LAG P95": duration(level.lag_p95_seconds),
    }


def _host_cells(level: Level) -> dict[str, str]:
    host = level.host
    return {
        "CONCURRENCY": str(level.concurrency),
        "CPU": _share(host.cpu),
        "OUR CPU": _share(host.own_cpu),
        "MEMORY": _share(host.memory),
        "OUR MEMORY": "-" if host.own_memory_bytes is None else f"{host.own_memory_bytes >> 20} MiB",
        "DISK BUSY": _share(host.disk),
        "CPU WAIT": _share(host.cpu_pressure),
        "MEMORY WAIT": _share(host.memory_pressure),
        "DISK WAIT": _share(host.disk_pressure),
    }


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def rate(per_minute: float | None) -> str:
    return "-" if per_minute is None else f"{per_minute:.{2 if per_minute < 10 else 1}f}"


def capacity_headline(report: Report) -> list[str]:
    """The finding, and then its reasons. Empty with one level."""
    if not (found := report.capacity):
        return []
    if found.finding == "unknown":
        return [f"The sweep cannot tell where throughput stops growing: {found.why_unknown}."]
    levels = {level.concurrency: level for level in report.levels}
    low = levels[found.concurrency or 0]
    if found.finding == "growing":
        return [
            f"Throughput still grows at concurrency {low.concurrency}: {rate(low.trials_per_minute)} trials a minute."
        ]
    high = levels[found.next_concurrency or 0]
    before, after = low.trials_per_minute or 0, high.trials_per_minute or 0
    where = f"at concurrency {low.concurrency}"
    if after > before * _FLAT:
        where = f"between concurrency {low.concurrency} and {high.concurrency}"
    resources = {
        "cpu": "this host's CPU",
        "memory": "memory",
        "disk": "this host's disk",
        "service": "the replay service itself",
    }
    reason = resources[found.resource] if found.resource else found.phase and PHASE_IN_WORDS[found.phase]
    lines = [
        f"Throughput stops growing {where}" + (f", bound by {reason}." if reason else ". The sweep cannot tell why."),
        f"Trials a minute: {rate(before)} at {low.concurrency}, and {rate(after)} at {high.concurrency}.",
    ]
    if found.phase:
        then, now = (duration(level.phases[found.phase].mean_seconds) for level in (low, high))
        lines.append(f"On average, {PHASE_IN_WORDS[found.phase]} goes from {then} to {now}.")
    if (high.passed or 0) < (low.passed or 0) or high.errored > low.errored:
        lines.append(
            f"A trial that breaks is no gain: passes go from {low.passed} to {high.passed}, "
            f"and errors from {low.errored} to {high.errored}."
        )
    if found.host_was_busy:
        lines.append("Other programs kept this host's CPU full, so the sweep cannot tell whether the trials lack it.")
    elif not found.resource and high.host.samples:
        lines.append("Nothing ran out on this host: look for a lock, a queue, a quota or another host.")
        if found.phase == "agent" and (report.pace or "").startswith("by an engine"):
            lines.append("The engine slows down under load, so it may be that queue.")
    return lines


def is_compared(report: Report) -> bool:
    return any(level.compared for level in report.levels)


def change_of(trial: TrialReport) -> str:
    rewards = reward_change(trial.recorded_reward, trial.reward, trial.recorded_rewards, trial.rewards)
    return rewards or f"recorded {_reward(trial.recorded_reward)}, {trial.status}"


def reward_change(
    recorded: float | None, replayed: float | None, then: dict[str, float], now: dict[str, float]
) -> str | None:
    """`then` and `now` are by name."""
    if (names := changed_rewards(then, now)) and len(then | now) > 1:
        return "; ".join(f"{n}: recorded {_reward(then.get(n))}, replayed {_reward(now.get(n))}" for n in names)
    if recorded is None or replayed is None or is_same_reward(recorded, replayed):
        return None
    return f"recorded {_reward(recorded)}, replayed {_reward(replayed)}"


def _reward(value: float | None) -> str:
    return "none" if value is None else f"{value:.8g}"


def facts_of(trial: TrialReport) -> list[tuple[str, str]]:
    """What is shown of a trial that went wrong, beside its steps."""
    facts = {
        "evidence": trial.evidence,
        "agent": trial.agent_error != trial.evidence and trial.agent_error,
        "verifier": trial.verifier_error != trial.evidence and trial.verifier_error,
        "task": trial.task_edited and "edited since it was recorded",
        "reruns": reruns_of(trial),
        "folder": trial.directory or trial.log,
    }
    return [(label, text) for label, text in facts.items() if text]


def steps_of(trial: TrialReport) -> list[TrialIncident]:
    """Those that newly went wrong, or else the changed output that is the cause."""
    changed_output = trial.cause_change or trial.first_change
    return trial.failed_steps or ([changed_output] if changed_output else [])


def reruns_of(trial: TrialReport) -> str:
    return ", then ".join(f"{run.status} ({run.error})" if run.error else run.status for run in trial.reruns)


def slowdown_of(found: Slowdown) -> str:
    than = "in the recording" if found.than is None else f"at {found.than}"
    return f"at concurrency {found.concurrency}, {PHASE_IN_WORDS[found.phase]} is slower than {than}"


def basis(report: Report) -> str | None:
    tolerance = f" Rewards are equal within {report.reward_tolerance:g}." * is_compared(report)
    return report.pace and f"Pace: {report.pace}.{tolerance}"


def unstable_tasks(report: Report) -> list[TaskReport]:
    return sorted((task for task in report.tasks if task.stability != "stable"), key=lambda task: task.stability)


def stability_in_words(report: Report) -> str:
    counts = Counter(task.stability for task in report.tasks)
    return ", ".join(f"{counts[kind]} {kind}" for kind in ("stable", "flaky", "always changed"))


def causes_in_words(causes: Iterable[Cause]) -> str:
    return ", ".join(IN_WORDS[cause] for cause in causes)


def changes_headline(report: Report) -> str | None:
    """None if no trial has a recorded verdict to compare."""
    if not is_compared(report):
        return None
    compared = sum(level.compared for level in report.levels)
    causes = Counter(trial.cause for trial in report.trials if trial.cause)
    if not causes:
        unfinished = " The sweep is unfinished." * any(level.missing for level in report.levels)
        return f"No trial changed: {compared} of {compared} got their recorded verdict.{unfinished}"
    counts = ", ".join(f"{IN_WORDS[cause]} ({count})" for cause, count in causes.most_common())
    return f"{causes.total()} of {compared} trials changed from their recording. Causes: {counts}."


def name_of(trial: TrialReport) -> str:
    return f"{trial.instance} (attempt {trial.attempt})" if trial.attempt else trial.instance


def turn_of(incident: TrialIncident) -> str:
    """A command's result arrives with the request after the one that asked for it."""
    turn = f"turn {incident.turn}{' (side call or sub-agent)' if incident.side else ''}"
    return turn if incident.command is None else f"{turn}, with the result of turn {incident.turn - 1}"


def verdict_of(trial: TrialReport) -> str:
    facts = {"agent exit": trial.exit_code, "verifier exit": trial.verify_exit_code, "reward": trial.reward}
    known = [f"{name} {value:g}" for name, value in facts.items() if value is not None]
    return ", ".join([*known, *([f"misses: {trial.misses}"] if trial.misses else [])])


def drops(report: Report) -> list[tuple[Level, Level]]:
    """Each finished level whose accuracy is below that of a lower one, after the best of those."""
    found: list[tuple[Level, Level]] = []
    best: Level | None = None
    for level in report.levels:
        if level.accuracy is None or level.missing:
            continue
        if best and level.accuracy < (best.accuracy or 0):
            found.append((best, level))
        else:
            best = level
    return found


def supported_drops(report: Report) -> list[tuple[Level, Level]]:
    """Those that chance does not explain. Every level runs the same trials, so they are compared in pairs."""
    passed: dict[int, set[int | None]] = {level.concurrency: set() for level in report.levels}
    for trial in report.trials:
        if trial.status == "passed":
            passed[trial.concurrency].add(trial.number)
    pairs = ((drop, passed[drop[0].concurrency], passed[drop[1].concurrency]) for drop in drops(report))
    return [drop for drop, before, after in pairs if is_beyond_chance(len(before - after), len(after - before))]


def headline(report: Report) -> str:
    if report.source == "journal":
        level = report.levels[0]
        return f"Runs: {level.total}. Calls: {level.calls}. Misses: {level.misses}. Divergences: {level.divergences}."
    if found := supported_drops(report):
        return f"{_drop_in_words(*found[0]).capitalize()}."
    if found := drops(report):
        before, after = (f"{percent(level.accuracy)} at concurrency {level.concurrency}" for level in found[0])
        return f"Accuracy is {before} and {after}: too few trials differ to rule out chance."
    if any(level.missing for level in report.levels):
        return "The sweep is unfinished."
    shares = {level.accuracy for level in report.levels}
    if len(shares) > 1:
        return "Accuracy differs between levels, but does not fall as concurrency rises."
    return f"Accuracy is {percent(shares.pop())} at concurrency {', '.join(str(x.concurrency) for x in report.levels)}."


def failures(report: Report, conditions: Collection[Condition]) -> list[str]:
    """Why the exit status is to fail. Figures that are incomplete meet no condition."""
    if report.trials and all((trial.error or "").startswith(COULD_NOT_START) for trial in report.trials):
        return [f"no trial ran: {report.trials[0].error}"]
    if report.source == "sweep" and report.trials and not any(level.calls for level in report.levels):
        return [_NO_CALLS]
    misses = report.stray_misses + sum(level.misses for level in report.levels)
    divergences = report.stray_divergences + sum(level.divergences for level in report.levels)
    failed = sum(trial.status == "failed" for trial in report.trials)
    changed = sum(level.changed or 0 for level in report.levels)
    found: dict[Condition, list[str]] = {
        "miss": [f"misses: {misses}"] if misses else [],
        "divergence": [f"divergences: {divergences}"] if divergences else [],
        "drop": [_drop_in_words(*drop) for drop in drops(report)],
        "failure": [f"failed trials: {failed}"] if failed else [],
        "changed": [f"changed trials: {changed}"] if changed else [],
        "slower": list(map(slowdown_of, report.slower or ())),
    }
    reasons = [reason for condition, reasons in found.items() if condition in conditions for reason in reasons]
    if conditions and not report.complete:
        reasons.append("the figures are incomplete")
    if conditions and not any(level.calls for level in report.levels):
        reasons.append("no trial made a model call")
    if report.source == "journal" and {"drop", "failure"} & set(conditions):
        reasons.append("a journal holds no verdicts, so `drop` and `failure` cannot be checked")
    if "changed" in conditions and not is_compared(report):
        reasons.append("`changed` cannot be checked: it needs recorded rewards, and --verify, --job or --harbor")
    if "slower" in conditions and report.slower is None:
        reasons.append("`slower` cannot be checked: it needs two levels, or a harness that recorded its phases")
    return reasons


def _drop_in_words(best: Level, level: Level) -> str:
    before, after = percent(best.accuracy), percent(level.accuracy)
    return f"accuracy drops from {before} at concurrency {best.concurrency} to {after} at {level.concurrency}"
