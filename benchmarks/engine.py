"""Sends measured runs to a running `serve --engine`, and compares its times with the real server's.

python benchmarks/engine.py ENGINE RUN.csv... [--speed X] [--plot FILE.svg]
"""

import argparse
import asyncio
import math
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from replay_service import jsontext
from replay_service.experiments.bench.call import Sample, call
from replay_service.experiments.bench.connections import connections
from replay_service.experiments.fit.fitting import Spreads
from replay_service.experiments.fit.runs import Measured, MeasuredRun, read_runs
from replay_service.files import recording
from replay_service.process.service import running_service
from replay_service.trajectory import Message, Text, Trajectory, Turn, Usage

_COLOURS = ("#0b62c4", "#c4500b", "#2b8a3e", "#7a7a7a")
_PANELS = (("First token", (0.1, 0.3, 1, 3, 10, 30)), ("Token gap", (0.05, 0.07, 0.1, 0.14)))  # the ticks, in seconds
_SIDE, _TOP = 270, 40


async def served(run: MeasuredRun, engine: Path, speed: float) -> list[Measured]:
    """Each request becomes a recording with its sizes, and is sent at its time."""
    turns = [
        Turn((Text(" word" * work.output),), usage=Usage(work.prompt, work.output), inputs=(Message("user", str(n)),))
        for n, (work, *_) in enumerate(run.requests)
    ]

    async def timed(request: Measured, turn: Turn, number: int) -> Measured:
        await asyncio.sleep((request.start - run.requests[0].start) / speed)
        body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": str(number)}]}
        sample = Sample(instance="", turn=0, started=0, request_bytes=0)
        await call(client, f"{service.url}/v1/chat/completions", {}, jsontext.dumps(body), turn, sample)
        if sample.error:
            raise SystemExit(f"{run.name}: {sample.error}")
        seconds = speed / 1000
        return request._replace(first_token=sample.first_token_ms * seconds, duration=sample.end_to_end_ms * seconds)

    with tempfile.TemporaryDirectory() as folder:
        recording.write(logs := Path(folder, "logs.jsonl"), [Trajectory((turn,)) for turn in turns])
        with running_service(["serve", logs, f"--engine={engine}", f"--speed={speed}"]) as service:
            async with connections(3600, time.monotonic) as client:
                return await asyncio.gather(*map(timed, run.requests, turns, range(len(turns))))


def _played(engine: Path, speed: float, run: MeasuredRun) -> list[Measured]:
    return asyncio.run(served(run, engine, speed))


def plot(results: dict[str, tuple[Spreads, Spreads]]) -> str:
    """A dot for each decile, and a large one for the median."""
    shapes = []

    def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#333") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>')

    for panel, (title, ticks) in enumerate(_PANELS):
        left, bottom = 60 + 360 * panel, _TOP + _SIDE

        def along(seconds: float, ticks: tuple[float, ...] = ticks) -> float:
            return round(_SIDE * math.log(seconds / ticks[0], ticks[-1] / ticks[0]), 1)

        text(left, _TOP - 14, f"{title}: predicted (up) against measured", "start")
        for tick in ticks:
            x, y = left + along(tick), bottom - along(tick)
            shapes.append(f'<path d="M{left} {y}h{_SIDE}M{x} {_TOP}v{_SIDE}" stroke="#ddd"/>')
            label = f"{tick:g} s" if tick >= 1 else f"{tick * 1000:.0f} ms"
            text(x, bottom + 18, label)
            text(left - 6, y + 4, label, "end")
        shapes.append(f'<path d="M{left} {bottom}l{_SIDE} -{_SIDE}" stroke="#333" stroke-dasharray="4"/>')
        for place, ((name, pair), colour) in enumerate(zip(results.items(), _COLOURS, strict=False)):
            text(left + _SIDE - 6, bottom - 8 - 16 * place, name, "end", colour)
            for decile in range(1, 10):
                x, y = (along(each[panel][len(each[panel]) * decile // 10]) for each in pair)
                radius = 6 if decile == 5 else 2.5
                shapes.append(f'<circle cx="{left + x}" cy="{bottom - y:.1f}" r="{radius}" fill="{colour}"/>')
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 340" font-family="sans-serif" font-size="13">'
    return "\n".join([opening, '<rect width="720" height="340" fill="#fff"/>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--speed", type=float, default=1)
    parser.add_argument("--plot", type=Path, help="draws up to four runs")
    options, results = parser.parse_args(), {}
    runs = [read_runs(path, print)[0] for path in options.runs]
    with ProcessPoolExecutor(len(runs)) as processes:  # each with a service of its own, which is mostly idle
        plays = list(processes.map(partial(_played, options.engine, options.speed), runs))
    for path, run, played in zip(options.runs, runs, plays, strict=True):
        results[path.stem] = Spreads.of(run.requests), Spreads.of(played)
        for (title, _), real, ours in zip(_PANELS, *results[path.stem], strict=True):
            error, tail = median(ours) / median(real) - 1, len(real) * 9 // 10
            figures = f"median {median(real) * 1000:.1f} ms, served {median(ours) * 1000:.1f} ms ({error:+.1%})"
            print(f"{path.stem}, {title.lower()}: {figures}; p90 {ours[tail] / real[tail] - 1:+.0%}", flush=True)
    if options.plot:
        options.plot.write_text(plot(results))


if __name__ == "__main__":
    main()
