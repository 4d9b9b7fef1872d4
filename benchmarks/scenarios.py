"""Measurements of one load each. A scenario yields rows of labels and figures."""

import json
import subprocess
import time
from collections.abc import Iterator

import httpx
from peers import PEERS
from rig import Rig
from servers import GAP_MS, OURS, PACED, Server, service, started

from replay_service.process.service import metric_in

SOAK_MINUTES = 10
SOAK_HANG_UP_PERCENT = 30


def paced(rig: Rig) -> Iterator[dict]:
    """The peers cannot hold attempts, so they get the hot workload, which favours them."""
    for streams in (1, 400, 1000, 1500, 2000, 2500):
        for name in (OURS, *PEERS) if streams <= 1000 else (OURS,):
            kind, workload = ("cold", rig.workloads.cold) if name == OURS else ("hot", rig.workloads.hot)
            labels = {"server": name, "workload": kind, "streams": rig.workloads.scaled(streams)}
            yield {**labels, **rig.measured(name, workload, streams)}


def unpaced(rig: Rig) -> Iterator[dict]:
    yield {"server": OURS, "workload": "cold", **rig.measured(OURS, rig.workloads.cold, None)}
    for name in (OURS, *PEERS):
        yield {"server": name, "workload": "hot", **rig.measured(name, rig.workloads.hot, None)}


def overload(rig: Rig) -> Iterator[dict]:
    """On the hot workload, since the cold one has too few requests for so many streams."""

    def measure() -> dict:
        with started(service("serve", *rig.workloads.hot.logs, *PACED)) as server:
            figures = rig.result_of(rig.start_load(server, rig.workloads.hot, 5000, 2 * rig.seconds))
            metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
        on_time = metric_in(metrics, "replay_pacing_lag_seconds_bucket", le=str(GAP_MS / 1000))
        late_share = 1 - on_time / metric_in(metrics, "replay_pacing_lag_seconds_count")
        return {"replies_late_by_metric": late_share, **figures}

    yield {"streams": rig.workloads.scaled(5000), **rig.repeated(measure)}


def soak(rig: Rig) -> Iterator[dict]:
    """Ten minutes need more requests than the cold workload has, so they come round again, in new sessions."""
    workload, minute_seconds = rig.workloads.cold_with_openings, 60 * rig.workloads.scale
    options = ["--on-repeat", "next", "--journal", rig.scratch / "journal.jsonl"]
    with started(service("serve", *workload.logs, *PACED, *options)) as server:
        yield {"minute": 0, **_held_by(server)}
        load = rig.start_load(server, workload, 1000, SOAK_MINUTES * minute_seconds, ["-s", "-h", SOAK_HANG_UP_PERCENT])
        for minute in range(1, SOAK_MINUTES + 1):
            time.sleep(minute_seconds)
            yield {"minute": minute, **_held_by(server)}
        figures = rig.result_of(load)
        time.sleep(1)
        yield {"minute": "after", **_held_by(server)}
        yield figures


def _held_by(server: Server) -> dict:
    return {"memory_mb": server.memory_mb(), "open_files": server.open_files()}


def bench(rig: Rig) -> Iterator[dict]:
    """Whether `bench` measures a pace that we know."""
    [store] = rig.workloads.hot.logs
    with started(service("serve", store, *PACED, "--time-to-first-token", 300)) as server:
        caps = ["--max-trajectories", 20, "--max-turns", 2, "--concurrent-sessions", 20, "--runs", rig.runs]
        command = map(str, service("bench", store, "--url", server.url, *caps, "--json"))
        pooled = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["pooled"]["all"]
    for name, setting in (("first_token", 300), ("inter_token", GAP_MS)):
        yield {"time": name, "set_ms": setting, **pooled[name]}
