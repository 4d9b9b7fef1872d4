"""A comparison in words, for the terminal and the page."""

import sys

from replay_service.experiments.compare.comparison import SideBySide, VerdictCounts, VerdictDifference
from replay_service.experiments.report.causes import IN_WORDS
from replay_service.experiments.report.findings import duration, interval
from replay_service.viewer import pages

SIDE_COLUMNS = ("SIDE", "PATH", "PASS/TOTAL", "ACCURACY 95% CI", "MEAN REWARD", "SANDBOX P50")


def page(comparison: SideBySide) -> str:
    return pages.render("compare.html", comparison=comparison, words=sys.modules[__name__], duration=duration)


def headline(comparison: SideBySide) -> str:
    verdicts = f"Verdicts that differ: {len(comparison.differences)} of {comparison.verdicts_compared}."
    commands = f"Commands in B: {len(comparison.slower)} slower, {len(comparison.faster)} faster."
    return " ".join(
        [
            verdicts if comparison.verdicts_compared else "Verdicts were not compared.",
            commands if comparison.commands_compared else "Commands' times were not compared.",
        ]
    )


def side_rows(comparison: SideBySide) -> list[list[str]]:
    return [
        [
            name,
            side.path,
            f"{side.passed}/{side.total}",
            interval(side.accuracy_interval),
            "-" if side.mean_reward is None else f"{side.mean_reward:.4g}",
            duration(side.sandbox_p50_seconds),
        ]
        for name, side in (("A", comparison.a), ("B", comparison.b))
    ]


def name_of(difference: VerdictDifference) -> str:
    return f"{difference.instance} (attempt {difference.attempt})" if difference.attempt else difference.instance


def verdicts_of(difference: VerdictDifference) -> str:
    return f"A {_in_words(difference.a)}; B {_in_words(difference.b)}"


def cause_of(difference: VerdictDifference) -> str:
    return IN_WORDS[difference.cause] + (f", in {difference.side.upper()}" if difference.side else "")


def _in_words(verdicts: VerdictCounts) -> str:
    is_partial = verdicts.mean_reward not in (None, verdicts.passed / verdicts.total)
    reward = f", reward {verdicts.mean_reward:.4g}" if is_partial else ""
    errored = f", errored {verdicts.errored}" if verdicts.errored else ""
    return f"passed {verdicts.passed}/{verdicts.total}{errored}{reward}"
