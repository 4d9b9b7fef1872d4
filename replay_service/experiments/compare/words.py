"""A comparison in words, for the terminal and the page."""

import sys
from collections.abc import Collection

from replay_service.experiments.calls import TrialIncident
from replay_service.experiments.compare.comparison import SideBySide, VerdictCounts, VerdictDifference
from replay_service.experiments.report.causes import IN_WORDS, changed_rewards
from replay_service.experiments.report.findings import PHASE_IN_WORDS, duration, interval
from replay_service.experiments.sweep_folder import Condition
from replay_service.viewer import pages

SIDE_COLUMNS = ("SIDE", "PATH", "PASS/TOTAL", "ACCURACY CI", "MEAN REWARD", "MISSES", "DIVERG", "SANDBOX P50")
PHASE_COLUMNS = ("CONCURRENCY", "PHASE", "TRIALS", "MEAN IN A", "MEAN IN B", "B IS")
CONDITIONS: tuple[Condition, ...] = ("changed", "slower", "miss", "divergence")


def page(comparison: SideBySide) -> str:
    return pages.render("compare.html", comparison=comparison, words=sys.modules[__name__], duration=duration)


def headline(comparison: SideBySide) -> tuple[str, str]:
    """Of the verdicts, and of the times."""
    verdicts = f"Verdicts that differ: {len(comparison.differences)} of {comparison.verdicts_compared}."
    slower, faster = ({t.phase for t in comparison.phases if t.change == change} for change in ("slower", "faster"))
    phases = f"Phases in B: {len(slower)} slower, {len(faster)} faster."
    commands = f"Commands in B: {len(comparison.slower)} slower, {len(comparison.faster)} faster."
    verdicts = verdicts if comparison.verdicts_compared else "Verdicts were not compared."
    phases = phases if comparison.phases else "Phases were not compared."
    commands = commands if comparison.commands_compared else "Commands' times were not compared."
    return verdicts, f"{phases} {commands}"


def side_rows(comparison: SideBySide) -> list[list[str]]:
    return [
        [
            name,
            side.path,
            f"{side.passed}/{side.total}",
            interval(side.accuracy_interval),
            "-" if side.mean_reward is None else f"{side.mean_reward:.4g}",
            str(side.misses),
            str(side.divergences),
            duration(side.sandbox_p50_seconds),
        ]
        for name, side in (("A", comparison.a), ("B", comparison.b))
    ]


def phase_rows(comparison: SideBySide) -> list[list[str]]:
    return [
        [
            str(t.concurrency or "-"),
            t.phase,
            str(t.trials),
            duration(t.a_seconds),
            duration(t.b_seconds),
            t.change or "within noise",
        ]
        for t in comparison.phases
    ]


def failures(comparison: SideBySide, conditions: Collection[Condition]) -> list[str]:
    """Why the exit status is to fail. What could not be compared meets no condition."""
    a, b = comparison.a, comparison.b
    phases = dict.fromkeys(PHASE_IN_WORDS[time.phase] for time in comparison.phases if time.change == "slower")
    found: dict[Condition, dict[str, object]] = {
        "changed": {
            f"verdicts that differ: {len(comparison.differences)}": comparison.differences,
            "no verdict could be compared": not comparison.verdicts_compared,
        },
        "slower": {
            f"slower in B: {', '.join(phases)}": phases,
            f"commands that are slower in B: {len(comparison.slower)}": comparison.slower,
            "no time could be compared": not (comparison.phases or comparison.commands_compared),
        },
        "miss": {f"misses: {a.misses} in A, {b.misses} in B": b.misses > a.misses},
        "divergence": {f"divergences: {a.divergences} in A, {b.divergences} in B": b.divergences > a.divergences},
    }
    reasons = [reason for condition in conditions for reason, holds in found[condition].items() if holds]
    return reasons + ["a sweep is unfinished"] * bool(conditions and not comparison.complete)


def facts_of(difference: VerdictDifference) -> list[tuple[str, str]]:
    facts = {"cause": cause_of(difference), "evidence": difference.evidence, "folder": difference.directory}
    return [(label, text) for label, text in facts.items() if text]


def steps_of(difference: VerdictDifference) -> list[TrialIncident]:
    return difference.failed_steps or ([difference.change] if difference.change else [])


def labels_of(difference: VerdictDifference) -> tuple[str, str]:
    """Of a step's two outputs."""
    return ("In B", "In A") if difference.side == "a" else ("In A", "In B")


def name_of(difference: VerdictDifference) -> str:
    return f"{difference.instance} (attempt {difference.attempt})" if difference.attempt else difference.instance


def verdicts_of(difference: VerdictDifference) -> str:
    a, b = difference.a.mean_rewards, difference.b.mean_rewards
    names = changed_rewards(a, b) if len(a | b) > 1 else []
    named = "".join(f"; {name} {a.get(name, 'none')} in A, {b.get(name, 'none')} in B" for name in names)
    return f"A {_in_words(difference.a)}; B {_in_words(difference.b)}{named}"


def cause_of(difference: VerdictDifference) -> str:
    return IN_WORDS[difference.cause] + (f", in {difference.side.upper()}" if difference.side else "")


def _in_words(verdicts: VerdictCounts) -> str:
    is_partial = verdicts.mean_reward not in (None, verdicts.passed / verdicts.total)
    reward = f", reward {verdicts.mean_reward:.4g}" if is_partial else ""
    errored = f", errored {verdicts.errored}" if verdicts.errored else ""
    return f"passed {verdicts.passed}/{verdicts.total}{errored}{reward}"
