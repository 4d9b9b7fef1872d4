"""The report as one page: the geometry of its charts and timelines."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from replay_service.experiments.report import findings
from replay_service.experiments.report.causes import IN_WORDS
from replay_service.experiments.report.figures import Report, TrialReport
from replay_service.viewer import pages

_LANE_WIDTH = 1000
# In the order of drawing: least width, top, height. A call that took no time must still show.
_BARS = {
    "life": (0, 6, 2),
    "sandbox": (0, 2, 10),
    "model": (2, 0, 14),
    "fault": (5, 0, 14),
    "divergence": (7, 0, 14),
    "miss": (7, 0, 14),
}


@dataclass(frozen=True)
class _Series:
    name: str
    points: list[tuple[float, float, str]]


@dataclass(frozen=True)
class _Plot:
    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[_Series]
    width = 480
    height = 170
    left = 58
    top = 10
    bottom = 134


def render(report: Report) -> str:
    longest = max((trial.seconds for trial in report.trials), default=0) or 1
    timelines: defaultdict[int, list[tuple[TrialReport, dict[str, str]]]] = defaultdict(list)
    for trial in report.trials:
        if trial.seconds or trial.calls:
            timelines[trial.concurrency].append((trial, _lane(trial, longest)))
    return pages.render(
        "report.html",
        report=report,
        findings=findings,
        cause_in_words=IN_WORDS,
        columns=list(findings.table(report)[0]),
        rows=_rows(report),
        plots=_plots(report) if len(report.levels) > 1 else [],
        timelines=timelines,
        longest=longest,
    )


def _rows(report: Report) -> list[list[tuple[str, str]]]:
    dropped = {level.concurrency for _, level in findings.supported_drops(report)}
    rows = []
    for level, cells in zip(report.levels, findings.table(report), strict=True):
        tones = {
            "CHANGED": "bad" if level.changed else "good",
            "ACCURACY": "bad" if level.concurrency in dropped else "",
            "MISSES": "bad" if level.misses else "",
            "DIVERG": "warn" if level.divergences else "",
            "ERRORED": "warn" if level.errored else "",
        }
        rows.append([(text, tones.get(column, "")) for column, text in cells.items()])
    return rows


def _plots(report: Report) -> list[_Plot]:
    levels = [level.concurrency for level in report.levels]
    accuracy = {"accuracy": [level.accuracy for level in report.levels]}
    waits = {
        "p95": [level.sandbox_p95_seconds for level in report.levels],
        "p50": [level.sandbox_p50_seconds for level in report.levels],
    }
    ceiling = _round_up(max(wait or 0 for wait in waits["p95"]) or 1)
    return [
        _plot("Accuracy", levels, accuracy, 1, findings.percent, lambda share: f"{share:.0%}"),
        _plot("Sandbox time", levels, waits, ceiling, findings.duration, _time_tick(ceiling)),
    ]


def _time_tick(ceiling: float) -> Callable[[float], str]:
    return lambda seconds: f"{seconds:g} s" if ceiling >= 1 else f"{seconds * 1000:g} ms"


def _plot(
    title: str,
    levels: Sequence[int],
    values: Mapping[str, Sequence[float | None]],
    ceiling: float,
    label: Callable[[float], str],
    tick: Callable[[float], str],
) -> _Plot:
    """Levels stand evenly apart: they are mostly powers of something."""

    def y(value: float) -> float:
        return round(_Plot.bottom - value / ceiling * (_Plot.bottom - _Plot.top), 1)

    step = (_Plot.width - _Plot.left) / len(levels)
    xs = [round(_Plot.left + (index + 0.5) * step, 1) for index in range(len(levels))]
    series = [
        _Series(name, [(x, y(value), label(value)) for x, value in zip(xs, line, strict=True) if value is not None])
        for name, line in values.items()
    ]
    y_ticks = [(y(value), tick(value)) for value in (ceiling * quarter / 4 for quarter in range(5))]
    return _Plot(title, list(zip(xs, map(str, levels), strict=True)), y_ticks, series)


def _round_up(value: float) -> float:
    """To a number whose quarters are round too."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next((factor * unit for factor in (1, 1.2, 1.6, 2, 4, 6, 8) if factor * unit >= value), 10 * unit)


def _lane(trial: TrialReport, longest: float) -> dict[str, str]:
    """One SVG path for each kind of span, since a sweep may have a hundred thousand of them."""
    paths = dict.fromkeys(_BARS, "")
    spans: list[tuple[str, float, float]] = [(span.kind, span.start, span.end) for span in trial.timeline]
    for kind, start, end in [("life", 0.0, trial.seconds), *spans]:
        least, top, height = _BARS[kind]
        width = max(least, (end - start) / longest * _LANE_WIDTH)
        paths[kind] += f"M{start / longest * _LANE_WIDTH:.1f} {top}h{width:.1f}v{height}h-{width:.1f}z"
    return {kind: path for kind, path in paths.items() if path}
