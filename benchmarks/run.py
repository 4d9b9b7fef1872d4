"""Measures replay-service beside benchmaker, and prints the tables of docs/performance.md.

Needs Linux, two idle cores, cc and 10 GB of disk. Exits with 1 if any reply was wrong, missing or early.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rig import Figures, Rig
from servers import GAP_MS, service, started
from workloads import Workloads

from replay_service.open_files import raise_open_file_limit

Row = tuple[str, ...]


def peer(rig: Rig) -> Iterator[Row]:
    yield "Work", "replay-service", "benchmaker", "Ratio"
    for streams in (400, 1000):
        both = rig.medians(partial(rig.ours, streams), partial(rig.peer, streams))
        yield _compared(f"{streams:,} streams, p99 lateness in ms", "late_p99_ms", *both)
    yield _compared(f"{streams:,} streams, tokens a second", "tokens_per_s", *both)
    both = rig.medians(partial(rig.ours, None), partial(rig.peer, None))
    yield _compared("Unpaced replies a second", "replies_per_s", *both)


def streams(rig: Rig) -> Iterator[Row]:
    yield "Streams", "Median lateness in ms", "p99 lateness in ms", "Tokens a second"
    for count in (600, 800, 1500, 2000):
        (ours,) = rig.medians(partial(rig.ours, count))
        yield f"{count:,}", *(_number(ours[name]) for name in ("late_p50_ms", "late_p99_ms", "tokens_per_s"))


def memory(rig: Rig) -> Iterator[Row]:
    workloads = rig.workloads.tenfold, rig.workloads.sweep
    sizes = (sum(log.stat().st_size for log in workload.logs) / 1e6 for workload in workloads)
    yield "With 1,000 streams", *(f"{size:,.0f} MB of logs" for size in sizes), "Ratio"
    both = rig.medians(*(partial(rig.ours, 1000, workload) for workload in workloads))
    yield _compared("Memory in MB", "memory_mb", *both)
    yield _compared("Seconds to start", "start_s", *both)


def proxy(rig: Rig) -> Iterator[Row]:
    """The recorder has core 0. Our own server stands in for the model, and shares core 1 with the load."""
    workload, output = rig.workloads.sweep, rig.scratch / "recording.jsonl"

    def through_recorder(upstream: str) -> Figures:
        output.unlink(missing_ok=True)
        with started(service("record", "--upstream", upstream, "-o", output)) as recorder:
            return rig.load(recorder, workload, 200)

    yield "200 streams", "Through `record`", "Without it"
    with started(service("serve", *workload.logs, "--inter-token-time", GAP_MS), core=1) as model:
        both = rig.medians(partial(through_recorder, model.url), partial(rig.load, model, workload, 200))
    yield "Median lateness in ms", *(_number(each["late_p50_ms"]) for each in both)
    yield "p99 lateness in ms", *(_number(each["late_p99_ms"]) for each in both)


SCENARIOS = {scenario.__name__: scenario for scenario in (peer, streams, memory, proxy)}


def _compared(work: str, figure: str, one: Figures, other: Figures) -> Row:
    ratio = one[figure] / other[figure]
    return work, _number(one[figure]), _number(other[figure]), f"1/{1 / ratio:.0f}" if ratio < 0.2 else f"{ratio:.2f}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)}; default: all")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="each figure is the median of this many")
    parser.add_argument("--seconds", type=float, default=6, help="how long a load is measured")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the workloads here, for the next run")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario is called {', '.join(unknown)}")
    if min(options.runs, options.seconds) <= 0:
        parser.error("--runs and --seconds must be above 0")
    raise_open_file_limit()
    os.sched_setaffinity(0, {1})
    with tempfile.TemporaryDirectory(prefix="replay-benchmark-") as scratch:
        rig = Rig(Path(scratch), Workloads(options.keep or Path(scratch)), options.runs, options.seconds)
        for name in options.scenarios or SCENARIOS:
            rows = SCENARIOS[name](rig)
            head = next(rows)
            print(f"\n| {' | '.join(head)} |\n|---|{'--:|' * (len(head) - 1)}", flush=True)
            for row in rows:
                print(f"| {' | '.join(row)} |", flush=True)
    if rig.faults:
        sys.exit("\n".join(["Some replies were bad:", *rig.faults]))


if __name__ == "__main__":
    main()
