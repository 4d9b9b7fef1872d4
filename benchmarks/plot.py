"""Draws p99 lateness against streams, as SVG."""

import math
from itertools import groupby
from operator import itemgetter

_COLOURS = {"replay-service": "#0b62c4", "benchmaker": "#c4500b", "aimock": "#7a7a7a"}
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 690, 40, 320
_DECADES = 4  # 1 ms to 10 s


def lateness_plot(rows: list[dict], gap_ms: int) -> str:
    most = max(row["streams"] for row in rows)

    def x(streams: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * streams / most, 1)

    def y(milliseconds: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * math.log10(max(milliseconds, 1)) / _DECADES, 1)

    def text(left: float, top: float, words: str, anchor: str = "middle", colour: str = "#333") -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    shapes = [text(_LEFT, 22, f"p99 token lateness on one core, at {gap_ms} ms a token", "start")]
    for level in (10**power for power in range(_DECADES + 1)):
        shapes.append(f'<path d="M{_LEFT} {y(level)}H{_RIGHT}" stroke="#ddd"/>')
        shapes.append(text(_LEFT - 8, y(level) + 4, f"{level} ms" if level < 1000 else f"{level // 1000} s", "end"))
    shapes.append(f'<path d="M{_LEFT} {y(gap_ms)}H{_RIGHT}" stroke="#333" stroke-dasharray="4"/>')
    shapes.append(text(_LEFT + 6, y(gap_ms) - 5, "one token gap", "start"))
    shapes += [text(x(streams), _BOTTOM + 18, f"{streams:,}") for streams in range(0, most + 1, 500)]
    shapes.append(text((_LEFT + _RIGHT) / 2, _BOTTOM + 40, "concurrent streams"))
    ordered = sorted(rows, key=itemgetter("server", "streams"))
    for place, ((name, workload), series) in enumerate(groupby(ordered, itemgetter("server", "workload"))):
        points, colour = [(x(row["streams"]), y(row["late_p99_ms"])) for row in series], _COLOURS[name]
        line = " ".join(f"{left},{top}" for left, top in points)
        shapes.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes += [f'<circle cx="{left}" cy="{top}" r="3" fill="{colour}"/>' for left, top in points]
        shapes.append(text(_RIGHT, _TOP + 20 + 18 * place, f"{name}, {workload} workload", "end", colour))
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 370" font-family="sans-serif" font-size="13">'
    return "\n".join([opening, '<rect width="720" height="370" fill="#fff"/>', *shapes, "</svg>\n"])
