"""The report as one page: the geometry of its charts and timelines."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from replay_service.experiments.report import findings
from replay_service.experiments.report.capacity import PHASES
from replay_service.experiments.report.causes import IN_WORDS
from replay_service.experiments.report.figures import Level, Report
from replay_service.experiments.report.rows import TrialReport
from replay_service.viewer import pages

_LANE_WIDTH = 1000
# In the order of drawing: least width, top, height. A call that took no time must still show.
_BARS = {
    "life": (0, 6, 2),
    "start": (0, 2, 10),
    "verify": (0, 2, 10),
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
    return pages.render(
        "report.html",
        report=report,
        findings=findings,
        cause_in_words=IN_WORDS,
        tables=_tables(report),
        plots=_plots(report) if len(report.levels) > 1 else [],
        timelines=[(level, _lanes(report, level), _resources(level)) for level in report.levels if level.seconds],
    )


def _tables(report: Report) -> dict[str, list[dict[str, tuple[str, str]]]]:
    """Each cell with its tone."""
    dropped = {level.concurrency for _, level in findings.supported_drops(report)}
    tones = [
        {
            "CHANGED": "bad" if level.changed else "good",
            "ACCURACY": "bad" if level.concurrency in dropped else "",
            "MISSES": "bad" if level.misses else "",
            "DIVERG": "warn" if level.divergences else "",
            "ERRORED": "warn" if level.errored else "",
        }
        for level in report.levels
    ]
    return {
        name: [
            {column: (text, tone.get(column, "")) for column, text in row.items()}
            for row, tone in zip(rows, tones, strict=True)
        ]
        for name, rows in findings.tables(report).items()
    }


def _plots(report: Report) -> list[_Plot]:
    levels = [level.concurrency for level in report.levels]
    accuracy = {"accuracy": [level.accuracy for level in report.levels]}
    waits = {
        "p95": [level.sandbox_p95_seconds for level in report.levels],
        "p50": [level.sandbox_p50_seconds for level in report.levels],
    }
    throughput = {"throughput": [level.trials_per_minute for level in report.levels]}
    phases: dict[str, list[float | None]] = {
        phase: [level.phases[phase].p50_seconds for level in report.levels] for phase in PHASES
    }
    return [
        _plot("Trials a minute", levels, throughput, _ceiling(throughput), findings.rate, lambda rate: f"{rate:g}"),
        _time_plot("Phases, p50", levels, phases),
        _plot("Accuracy", levels, accuracy, 1, findings.percent, lambda share: f"{share:.0%}"),
        _time_plot("Sandbox time", levels, waits),
    ]


def _time_plot(title: str, levels: Sequence[int], values: Mapping[str, Sequence[float | None]]) -> _Plot:
    ceiling = _ceiling(values)
    return _plot(
        title, levels, values, ceiling, findings.duration, lambda s: f"{s:g} s" if ceiling >= 1 else f"{s * 1000:g} ms"
    )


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


def _ceiling(values: Mapping[str, Sequence[float | None]]) -> float:
    """A number above all, whose quarters are round too."""
    value = max(value or 0 for line in values.values() for value in line) or 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next((factor * unit for factor in (1, 1.2, 1.6, 2, 4, 6, 8) if factor * unit >= value), 10 * unit)


def _lanes(report: Report, level: Level) -> list[tuple[TrialReport, dict[str, str]]]:
    trials = [t for t in report.trials if t.concurrency == level.concurrency and (t.seconds or t.calls)]
    return [(trial, _lane(trial, level.seconds)) for trial in sorted(trials, key=lambda trial: trial.offset_seconds)]


def _resources(level: Level) -> dict[str, str]:
    """For each, the SVG path of an area that is 100 high when all of it is in use."""
    samples = level.host.samples
    return {
        name: "M0 100"
        + "".join(
            f"V{100 - sample[place] * 100:.0f}H{sample[0] / level.seconds * _LANE_WIDTH:.1f}" for sample in samples
        )
        + "V100z"
        for place, name in enumerate(("CPU", "Memory", "Disk busy"), 1)
        if samples
    }


def _lane(trial: TrialReport, longest: float) -> dict[str, str]:
    """One SVG path for each kind of span, since a sweep may have a hundred thousand of them."""
    paths = dict.fromkeys(_BARS, "")
    spans: list[tuple[str, float, float]] = [(span.kind, span.start, span.end) for span in trial.timeline]
    spans += [(phase, *span) for phase, span in trial.phases.items() if phase != "agent"]
    for kind, start, end in [("life", 0.0, trial.seconds), *spans]:
        least, top, height = _BARS[kind]
        width = max(least, (end - start) / longest * _LANE_WIDTH)
        paths[kind] += (
            f"M{(trial.offset_seconds + start) / longest * _LANE_WIDTH:.1f} {top}h{width:.1f}v{height}h-{width:.1f}z"
        )
    return {kind: path for kind, path in paths.items() if path}
