"""What is measured. Each scenario yields rows of labels and figures."""

import json
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator

import httpx
from rig import GAP_MS, OURS, SERVICE, Rig, Server, result_of, started
from workload import store_row, words

from replay_service.process.service import metric_in

PEERS = ("benchmaker", "aimock")
SECONDS = 6
REPEATS = 3
BACKGROUND_STREAMS = 400
_WORST_OF = ("errors", "wrong", "starved", "early_ms")  # a fault in any repeat must show


def repeated(measure: Callable[[], dict]) -> dict:
    runs = [measure() for _ in range(REPEATS)]
    return {name: (max if name in _WORST_OF else statistics.median)(run[name] for run in runs) for name in runs[0]}


def _fresh_load(rig: Rig, name: str, connections: int, paced: bool) -> dict:
    """A new process each time, so its caches start cold."""
    with started(rig.command(name, rig.workload() / "store.jsonl", paced)) as server:
        before, begun = server.cpu_seconds(), time.monotonic()
        figures = rig.load(server, connections, SECONDS, paced)
        user, system = (
            round((now - then) / (time.monotonic() - begun), 2)
            for now, then in zip(server.cpu_seconds(), before, strict=True)
        )
        return {**figures, "cpu_user": user, "cpu_kernel": system}


def paced(rig: Rig) -> Iterator[dict]:
    for streams in (1, 400, 1000, 1500, 2000, 2500, 3000):
        for name in (OURS, *PEERS) if streams <= 1000 else (OURS,):
            yield {
                "server": name,
                "streams": streams,
                **repeated(lambda n=name, s=streams: _fresh_load(rig, n, s, True)),
            }


def unpaced(rig: Rig) -> Iterator[dict]:
    for name in (OURS, *PEERS):
        yield {"server": name, **repeated(lambda n=name: _fresh_load(rig, n, 32, False))}


def startup(rig: Rig) -> Iterator[dict]:
    for name, tasks in ((OURS, 5000), ("benchmaker", 5000), (OURS, 50_000)):
        store = rig.workload(tasks) / "store.jsonl"

        def measure(command: list[object] = rig.command(name, store, paced=False)) -> dict:  # noqa: B008
            with started(command) as server:
                return {"ready_s": server.ready_seconds, "memory_mb": server.memory_mb()}

        yield {"server": name, "tasks": tasks, "store_mb": store.stat().st_size // 10**6, **repeated(measure)}


def growth(rig: Rig) -> Iterator[dict]:
    """One large thing each second, beside streams that must stay on time."""
    draws, store = random.Random(1), rig.scratch / "growth.jsonl"
    rows = [store_row(f"turn-{size}-{n}", [words(draws, size)]) for size in (6500, 65_000) for n in range(SECONDS)]
    rows.append(store_row("history", ["first", "second"]))
    store.write_text((rig.workload() / "store.jsonl").read_text() + "".join(json.dumps(row) + "\n" for row in rows))

    def history(megabytes: int) -> list[dict]:
        filler = [{"role": "assistant", "content": words(draws, 100)}, {"role": "user", "content": words(draws, 800)}]
        call = {"id": "history.0", "function": {"name": "bash", "arguments": "{}"}}
        last = [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": ""},
        ]
        return [*ask("history"), *filler * (megabytes * 10**6 // len(json.dumps(filler))), *last]

    def ask(name: str) -> list[dict]:
        return [{"role": "user", "content": f"# Task: {name}"}]

    cases = {
        "nothing large": (store, []),
        "1 MB history": (store, [history(1)] * SECONDS),
        "10 MB history": (store, [history(10)] * SECONDS),
        "6,500-token turn": (store, [ask(f"turn-6500-{n}") for n in range(SECONDS)]),
        "65,000-token turn": (store, [ask(f"turn-65000-{n}") for n in range(SECONDS)]),
        "50,000 tasks": (
            rig.workload(50_000) / "store.jsonl",
            [ask(f"{_name_stem(rig)}-{n}") for n in range(49_990, 49_996)],
        ),
    }
    for case, (path, conversations) in cases.items():
        bodies = [json.dumps({"messages": messages, "stream": True}).encode() for messages in conversations]
        yield {"case": case, **repeated(lambda p=path, b=bodies: _beside_streams(rig, rig.command(OURS, p, True), b))}


def _name_stem(rig: Rig) -> str:
    with (rig.workload() / "store.jsonl").open() as rows:
        return json.loads(rows.readline())["key"].rpartition("-")[0]


def _beside_streams(rig: Rig, command: list[object], bodies: list[bytes]) -> dict:
    with started(command) as server, httpx.Client(base_url=_url(server), trust_env=False) as client:
        load, waits = rig.start_load(server, BACKGROUND_STREAMS, SECONDS + 1), []
        time.sleep(2)
        for body in bodies:
            begun = time.monotonic()
            with client.stream("POST", "/v1/chat/completions", content=body) as response:
                next(response.raise_for_status().iter_bytes())
                waits.append((time.monotonic() - begun) * 1000)
            time.sleep(max(0, begun + 1 - time.monotonic()))
        figures = result_of(load)
        return {
            "its_first_token_ms": round(statistics.median(waits or [0]), 1),
            "peak_mb": server.memory_mb("VmHWM"),
            **figures,
        }


def overload(rig: Rig) -> Iterator[dict]:
    def measure() -> dict:
        with started(rig.command(OURS, rig.workload() / "store.jsonl", paced=True)) as server:
            figures = rig.load(server, 5000, 2 * SECONDS)
            metrics = httpx.get(f"{_url(server)}/metrics", trust_env=False).text
        on_time = metric_in(metrics, "replay_pacing_lag_seconds_bucket", le=str(GAP_MS / 1000))
        late_share = 1 - on_time / metric_in(metrics, "replay_pacing_lag_seconds_count")
        return {"replies_late_by_metric": round(late_share, 3), **figures}

    yield {"streams": 5000, **repeated(measure)}


def soak(rig: Rig) -> Iterator[dict]:
    with started(
        [*rig.command(OURS, rig.workload() / "store.jsonl", paced=True), "--journal", rig.scratch / "j"]
    ) as server:
        yield {"minute": 0, "memory_mb": server.memory_mb(), "open_files": server.open_files()}
        load = rig.start_load(server, 1000, 600, 30)
        for minute in range(1, 11):
            time.sleep(60)
            yield {"minute": minute, "memory_mb": server.memory_mb(), "open_files": server.open_files()}
        figures = result_of(load)
        time.sleep(1)
        yield {"minute": "after", "memory_mb": server.memory_mb(), "open_files": server.open_files(), **figures}


def proxy(rig: Rig) -> Iterator[dict]:
    """The recorder has core 0. Our own server stands in for the model, and shares core 1 with the load."""

    def measure(streams: int, recorded: bool) -> dict:
        with started(
            [*SERVICE, "serve", rig.workload() / "store.jsonl", "--inter-token-time", GAP_MS], core=1
        ) as model:
            if not recorded:
                return rig.load(model, streams, 3 * SECONDS)
            output = rig.scratch / f"recording-{model.port}-{model.pid}.jsonl"
            with started([*SERVICE, "record", "--upstream", _url(model), "-o", output]) as recorder:
                return rig.load(recorder, streams, 3 * SECONDS)

    for streams in (10, 200):
        for recorded in (False, True):
            figures = repeated(lambda s=streams, r=recorded: measure(s, r))
            yield {"streams": streams, "path": "recorded" if recorded else "direct", **figures}


def bench(rig: Rig) -> Iterator[dict]:
    """Whether `bench` measures a pace that we know."""
    store = rig.workload() / "store.jsonl"
    with started([*rig.command(OURS, store, paced=True), "--time-to-first-token", 300]) as server:
        caps = ["--max-trajectories", "20", "--max-turns", "2", "--concurrent-sessions", "20"]
        command = [*SERVICE, "bench", store, "--url", _url(server), *caps, "--json"]
        pooled = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["pooled"]["all"]
    for name, setting in (("first_token", 300), ("inter_token", GAP_MS)):
        yield {"time": name, "set_ms": setting, **pooled[name]}


def _url(server: Server) -> str:
    return f"http://127.0.0.1:{server.port}"


ALL = {scenario.__name__: scenario for scenario in (paced, unpaced, startup, growth, overload, proxy, bench, soak)}
