"""A report in words: its table, its headline, and the conditions that fail a CI job."""

from collections.abc import Collection

from replay_service.experiments.calls import Incident
from replay_service.experiments.report.figures import Level, Report, TrialReport
from replay_service.experiments.sweep_folder import Condition
from replay_service.process.guarded import COULD_NOT_START

COLUMNS = (
    "CONCURRENCY",
    "ACCURACY",
    "PASS/TOTAL",
    "MISSES",
    "DIVERG",
    "ERRORED",
    "SANDBOX P50",
    "SANDBOX P95",
    "LAG P95",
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


def cells(level: Level) -> list[str]:
    return [
        str(level.concurrency),
        percent(level.accuracy),
        f"{'-' if level.passed is None else level.passed}/{level.total}",
        *map(str, (level.misses, level.divergences, level.errored)),
        *map(duration, (level.sandbox_p50_seconds, level.sandbox_p95_seconds, level.lag_p95_seconds)),
    ]


def name_of(trial: TrialReport) -> str:
    return f"{trial.instance} (attempt {trial.attempt})" if trial.attempt else trial.instance


def turn_of(incident: Incident) -> str:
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


def headline(report: Report) -> str:
    if report.source == "journal":
        level = report.levels[0]
        return f"Runs: {level.total}. Calls: {level.calls}. Misses: {level.misses}. Divergences: {level.divergences}."
    if found := drops(report):
        return f"{_drop_in_words(*found[0]).capitalize()}."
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
    misses = report.stray_misses + sum(level.misses for level in report.levels)
    divergences = report.stray_divergences + sum(level.divergences for level in report.levels)
    failed = sum(trial.status == "failed" for trial in report.trials)
    found: dict[Condition, list[str]] = {
        "miss": [f"misses: {misses}"] if misses else [],
        "divergence": [f"divergences: {divergences}"] if divergences else [],
        "drop": [_drop_in_words(*drop) for drop in drops(report)],
        "failure": [f"failed trials: {failed}"] if failed else [],
    }
    reasons = [reason for condition, reasons in found.items() if condition in conditions for reason in reasons]
    if conditions and not report.complete:
        reasons.append("the figures are incomplete")
    if conditions and not any(level.calls for level in report.levels):
        reasons.append("no trial made a model call")
    if report.source == "journal" and {"drop", "failure"} & set(conditions):
        reasons.append("a journal holds no verdicts, so `drop` and `failure` cannot be checked")
    return reasons


def _drop_in_words(best: Level, level: Level) -> str:
    before, after = percent(best.accuracy), percent(level.accuracy)
    return f"accuracy drops from {before} at concurrency {best.concurrency} to {after} at {level.concurrency}"
