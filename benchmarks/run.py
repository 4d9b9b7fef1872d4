"""Measures replay-service beside benchmaker and aimock, and prints Markdown tables.

Needs Linux, two idle cores, git, cc, npm and 10 GB of disk. Exits with 1 if any reply was wrong or missing.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from growth import growth
from pages import pages
from plot import lateness_plot
from rig import Rig
from scenarios import bench, overload, paced, soak, unpaced
from servers import GAP_MS
from targets import attempts, proxy, targets
from workloads import Workloads

from replay_service.open_files import raise_open_file_limit

HERE = Path(__file__).parent
SCENARIOS = {
    each.__name__: each for each in (targets, proxy, paced, unpaced, attempts, growth, pages, overload, bench, soak)
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)}; default: all")
    add("--runs", type=int, default=3, metavar="N", help="each figure is the median of this many; default: 3")
    add("--seconds", type=float, default=6, help="how long a load is measured, after a 2 s ramp; default: 6")
    add("--scale", type=float, default=1, help="shrink logs, streams and the soak for a trial, as in 0.05")
    add("--keep", type=Path, metavar="DIR", help="keep the workloads here for the next run; empty it if they change")
    add("--plot", type=Path, metavar="SVG", help="draw `paced` here")
    add("--workload", type=Path, default=HERE / "hot.py", metavar="SCRIPT", help="in place of hot.py")
    add("--cold-workload", type=Path, default=HERE / "cold.py", metavar="SCRIPT", help="in place of cold.py")
    add("--generator", type=Path, metavar="C_FILE", help="in place of load.c, for Chat loads that need no option of it")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario is called {', '.join(unknown)}")
    if min(options.runs, options.seconds, options.scale) <= 0:
        parser.error("--runs, --seconds and --scale must be above 0")
    if options.generator and (not options.scenarios or "attempts" in options.scenarios):
        parser.error("`attempts` needs load.c: with --generator, name the other scenarios")
    return options


def _print_table(rows: Iterable[dict]) -> list[dict]:
    """Prints each row as it comes. A row with other columns starts a new table."""
    printed: list[dict] = []
    for row in rows:
        if not printed or list(row) != list(printed[-1]):
            print(f"\n| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
        printed.append(row)
    return printed


def main() -> None:
    options = _options()
    raise_open_file_limit()
    os.sched_setaffinity(0, {1})
    if options.generator:
        print(f"{options.generator.name} may repeat cold requests, and may not check the replies.")
    with tempfile.TemporaryDirectory(prefix="replay-benchmark-") as scratch:
        workloads = Workloads(options.keep or Path(scratch), options.workload, options.cold_workload, options.scale)
        rig = Rig(Path(scratch), workloads, options.runs, options.seconds, options.generator)
        for name in options.scenarios or SCENARIOS:
            print(f"\n## {name}", flush=True)
            begun, rows = time.monotonic(), _print_table(SCENARIOS[name](rig))
            print(f"\nThat took {time.monotonic() - begun:.0f} s.", flush=True)
            if name == "paced" and options.plot:
                options.plot.write_text(lateness_plot(rows, GAP_MS))
    if rig.faults:
        sys.exit("\n".join(["Replies were wrong or missing:", *rig.faults]))


if __name__ == "__main__":
    main()
