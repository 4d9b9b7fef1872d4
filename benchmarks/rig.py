"""Puts a load on a server from core 1, and keeps count of bad replies."""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from servers import GAP_MS, PACED, Server, benchmaker, service, started
from workloads import Workload, Workloads

UNPACED_CONNECTIONS = 32
Figures = dict[str, float]


@dataclass
class Rig:
    """Each run has a new server, whose caches are empty. With no `streams`, the replies are not paced."""

    scratch: Path
    workloads: Workloads
    runs: int
    seconds: float
    faults: list[str] = field(default_factory=list)

    def medians(self, *measures: Callable[[], Figures]) -> list[Figures]:
        """The measures take turns, so that a slow minute of the machine's falls on all of them."""
        rounds = [[measure() for measure in measures] for _ in range(self.runs)]
        return [
            {name: statistics.median(run[name] for run in runs) for name in runs[0]}
            for runs in zip(*rounds, strict=True)
        ]

    def ours(self, streams: int | None, workload: Workload | None = None) -> Figures:
        """As in a sweep: it deals attempts, and keeps a journal."""
        workload = workload or self.workloads.sweep
        with tempfile.TemporaryDirectory(dir=self.scratch) as journal:
            command = service("serve", *workload.logs, "--journal", journal, *(PACED if streams else []))
            with started(command) as server:
                figures = self.load(server, workload, streams)
                return figures | {"memory_mb": server.memory_mb(), "start_s": server.ready_seconds}

    def peer(self, streams: int | None) -> Figures:
        store = self.workloads.store
        with started(benchmaker(*store.logs, *(PACED if streams else []))) as server:
            return self.load(server, store, streams, is_ours=False)

    def load(self, server: Server, workload: Workload, streams: int | None, is_ours: bool = True) -> Figures:
        requests = workload.folder / ("stream.jsonl" if streams else "plain.jsonl")
        shape = (streams, self.seconds, GAP_MS) if streams else (UNPACED_CONNECTIONS, self.seconds, 0)
        command = ["taskset", "-c", 1, self._generator, *([] if workload.repeats else ["-1"]), server.port, requests]
        figures = json.loads(subprocess.check_output(list(map(str, [*command, *shape]))))
        # A peer that leaves a connection waiting is only slow. If we do, a reply is missing.
        for kind in ("errors", "wrong", *(("starved", "early") if is_ours else ())):
            if figures[kind]:
                self.faults.append(f"{kind}: {figures[kind]}, on {requests} with {shape[0]} connections")
        return figures

    @cached_property
    def _generator(self) -> Path:
        subprocess.run(["cc", "-O2", "-o", self.scratch / "load", Path(__file__).with_name("load.c")], check=True)
        return self.scratch / "load"
