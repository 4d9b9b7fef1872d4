"""Whether opening the viewer's pages makes streams late."""

import json
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
from prose import words
from rig import BACKGROUND_STREAMS, Rig
from servers import PACED, service, started

TASKS = 5000
LONG_RUN_TURNS = 430
PAGES_A_SECOND = 2

Address = Callable[[str, int], str]  # given the long run's id, and how many pages came before


def pages(rig: Rig) -> Iterator[dict]:
    """Pages that were not opened before, beside streams that must stay on time. The first also compiles templates."""
    command = service("serve", *rig.workloads.hot.logs, _write_logs(rig.scratch / "pages.jsonl"), *PACED)
    cases: dict[str, Address | None] = {
        "no page": None,
        "the list of tasks": lambda _, n: f"/?start={500 + 50 * n}",
        "a search": lambda _, n: f"/?q=task-{n}",
        "20 turns": lambda run, n: f"/recording?id={run}&start={20 * n}",
        "100,000 characters": lambda run, n: f"/recording-text?id={run}&block=0&start={1000 * n}",
    }
    with started(command) as server:
        listing = httpx.get(f"{server.url}/?q=long-run", trust_env=False, timeout=60).text
    [run] = re.findall(r"recording\?id=(\w+)", listing)  # ids are the same in every process
    for case, address in cases.items():
        yield {"case": case, **rig.repeated(lambda a=address: _beside_streams(rig, command, run, a))}


def _write_logs(path: Path) -> Path:
    draws = random.Random(1)
    run = [{"role": "user", "content": words(draws, 200_000)}]
    for number in range(LONG_RUN_TURNS):
        call = {"id": f"call_{number}", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
        run.append({"role": "assistant", "content": words(draws, 200), "tool_calls": [call]})
        run.append({"role": "tool", "tool_call_id": call["id"], "content": words(draws, 800)})
    rows = [{"instance_id": "long-run", "messages": run}]
    for number in range(TASKS):
        messages = [{"role": "user", "content": words(draws, 450)}, {"role": "assistant", "content": "done"}]
        rows.append({"instance_id": f"task-{number}", "messages": messages})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _beside_streams(rig: Rig, command: list[object], run: str, address: Address | None) -> dict:
    with started(command) as server, httpx.Client(trust_env=False, timeout=60) as client:
        load, waits = rig.start_load(server, rig.workloads.hot, BACKGROUND_STREAMS, rig.seconds + 1), []
        time.sleep(2)
        end = time.monotonic() + rig.seconds
        while address and (begun := time.monotonic()) < end:
            client.get(f"{server.url}{address(run, len(waits))}").raise_for_status()
            waits.append((time.monotonic() - begun) * 1000)
            time.sleep(max(0, begun + 1 / PAGES_A_SECOND - time.monotonic()))
        return {"page_ms": round(statistics.median(waits or [0]), 1), **rig.result_of(load)}
