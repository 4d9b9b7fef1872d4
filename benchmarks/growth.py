"""Whether one large request each second makes the other streams late."""

import json
import math
import random
import statistics
import time
from collections.abc import Iterator
from functools import partial

import httpx
from hot import store_row
from prose import words
from rig import BACKGROUND_STREAMS, Rig
from servers import PACED, service, started


def growth(rig: Rig) -> Iterator[dict]:
    count = math.ceil(rig.seconds)
    draws, store = random.Random(1), rig.scratch / "growth.jsonl"
    rows = [store_row(f"turn-{size}-{n}", [words(draws, size)]) for size in (6500, 65_000) for n in range(count)]
    rows.append(store_row("history", ["first", "second"]))
    store.write_text("".join(json.dumps(row) + "\n" for row in rows))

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
        "nothing large": [],
        "1 MB history": [history(1)] * count,
        "10 MB history": [history(10)] * count,
        "6,500-token turn": [ask(f"turn-6500-{n}") for n in range(count)],
        "65,000-token turn": [ask(f"turn-65000-{n}") for n in range(count)],
    }
    command = service("serve", *rig.workloads.hot.logs, store, *PACED)
    for case, conversations in cases.items():
        bodies = [json.dumps({"messages": messages, "stream": True}).encode() for messages in conversations]
        yield {"case": case, **rig.repeated(partial(_beside_streams, rig, command, bodies))}


def _beside_streams(rig: Rig, command: list[object], bodies: list[bytes]) -> dict:
    with started(command) as server, httpx.Client(base_url=server.url, trust_env=False) as client:
        load, waits = rig.start_load(server, rig.workloads.hot, BACKGROUND_STREAMS, rig.seconds + 1), []
        time.sleep(2)
        for body in bodies:
            begun = time.monotonic()
            with client.stream("POST", "/v1/chat/completions", content=body) as response:
                next(response.raise_for_status().iter_bytes())
                waits.append((time.monotonic() - begun) * 1000)
            time.sleep(max(0, begun + 1 - time.monotonic()))
        figures = rig.result_of(load)
        return {
            "its_first_token_ms": round(statistics.median(waits or [0]), 1),
            "peak_mb": server.memory_mb("VmHWM"),
            **figures,
        }
