"""Measures replay-service beside benchmaker and aimock. Needs Linux, two idle cores, cc, npm and 5 GB of disk."""

import argparse
import os
import tempfile
from pathlib import Path

import scenarios
from plot import lateness_plot
from rig import GAP_MS, HERE, Rig

from replay_service.open_files import raise_open_file_limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(scenarios.ALL)}; default: all")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="draw `paced` here")
    parser.add_argument("--workload", type=Path, default=HERE / "workload.py", help="a script in place of ours")
    parser.add_argument("--generator", type=Path, default=HERE / "load.c", help="a C file in place of ours")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(scenarios.ALL):
        parser.error(f"no scenario is called {', '.join(unknown)}")
    raise_open_file_limit()
    os.sched_setaffinity(0, {1})
    with tempfile.TemporaryDirectory(prefix="replay-benchmark-") as scratch:
        rig = Rig(Path(scratch), options.workload, options.generator)
        for name in options.scenarios or scenarios.ALL:
            print(f"\n{name}", flush=True)
            rows = []
            for row in scenarios.ALL[name](rig):
                print(" ", *(f"{label}={value}" for label, value in row.items()), flush=True)
                rows.append(row)
            if name == "paced" and options.plot:
                options.plot.write_text(lateness_plot(rows, GAP_MS))


if __name__ == "__main__":
    main()
