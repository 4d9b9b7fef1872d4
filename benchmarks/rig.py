"""Puts a load on a server from core 1, repeats it, and keeps count of bad replies."""

import json
import statistics
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from peers import PEERS
from servers import GAP_MS, OURS, PACED, Server, service, started
from workloads import Workload, Workloads

GENERATOR = Path(__file__).with_name("load.c")
BACKGROUND_STREAMS = 400
UNPACED_CONNECTIONS = 32
_WORST_OF = ("errors", "wrong", "starved", "early", "early_ms")  # a fault in any run must show


@dataclass
class Rig:
    scratch: Path
    workloads: Workloads
    runs: int
    seconds: float
    other_generator: Path | None = None
    faults: list[str] = field(default_factory=list)
    _measured: dict[tuple, dict] = field(default_factory=dict)

    def repeated(self, measure: Callable[[], dict]) -> dict:
        runs = [measure() for _ in range(self.runs)]
        return {
            name: round((max if name in _WORST_OF else statistics.median)(run[name] for run in runs), 3)
            for name in runs[0]
        }

    def measured(self, name: str, workload: Workload, streams: int | None) -> dict:
        """Paced with that many streams, or else unpaced. Scenarios that ask for the same measurement share it."""
        key = name, workload, streams
        if key not in self._measured:
            self._measured[key] = self.repeated(partial(self.fresh_run, *key))
        return self._measured[key]

    def fresh_run(self, name: str, workload: Workload, streams: int | None) -> dict:
        """In a new process, so that its caches start empty."""
        paced = streams is not None
        ours = service("serve", *workload.logs, *(PACED if paced else []))
        with started(ours if name == OURS else PEERS[name](*workload.logs, paced)) as server:
            before = server.cpu_seconds()
            figures = self.result_of(self.start_load(server, workload, streams), name)
            user, kernel = (now - then for now, then in zip(server.cpu_seconds(), before, strict=True))
            if not paced and figures.get("whole"):
                figures["cpu_us_a_call"] = round((user + kernel) / figures["whole"] * 1e6)
            used = {"cpu_user_s": user, "cpu_kernel_s": kernel, "memory_mb": server.memory_mb()}
            return {**figures, **used, "ready_s": server.ready_seconds}

    def start_load(
        self,
        server: Server,
        workload: Workload,
        streams: int | None,
        seconds: float | None = None,
        options: Sequence[object] = (),
    ) -> subprocess.Popen:
        if self.other_generator and workload.api == "chat" and not options:
            generator = [self._compiled(self.other_generator)]
        else:
            generator = [self._compiled(GENERATOR), "-a", workload.api, *([] if workload.repeats else ["-1"]), *options]
        requests = workload.folder / ("stream.jsonl" if streams else "plain.jsonl")
        connections, gap = (self.workloads.scaled(streams), GAP_MS) if streams else (UNPACED_CONNECTIONS, 0)
        command = ["taskset", "-c", 1, *generator, server.port, requests, connections, seconds or self.seconds, gap]
        return subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE)

    def result_of(self, load: subprocess.Popen, name: str = OURS) -> dict:
        """A peer that leaves a connection waiting is only slow. If we do, a reply is missing."""
        printed = load.communicate()[0]
        if load.returncode:
            raise SystemExit(f"the load failed: {' '.join(load.args)}")
        figures = json.loads(printed)
        for kind in ("errors", "wrong", *(["starved"] if name == OURS else [])):
            if figures.get(kind):
                self.faults.append(f"{name}: {kind}={figures[kind]} under `{' '.join(load.args[3:])}`")
        return figures

    def _compiled(self, source: Path) -> Path:
        program = self.scratch / ("load" if source == GENERATOR else "other-load")
        if not program.exists():
            subprocess.run(["cc", "-O2", "-o", program, source], check=True)
        return program
