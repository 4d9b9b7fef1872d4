"""Two engines behind the real vllm-router. Each pool holds half of the sessions, but not all of them."""

import asyncio
import random
import sys
import time
from contextlib import ExitStack
from statistics import median

import httpx
import pytest
from deployment_tools import TOOLS, background, free_ports, wait_for_200
from support import chat_body, store, trajectory, turn, user

from replay_service.pacing.engine_file import EngineSpec
from replay_service.process.service import running_service
from replay_service.trajectory import Usage

pytestmark = pytest.mark.deployment

SESSIONS, TURNS = 16, 8
ENGINE = EngineSpec(pool_tokens=70_000, step_ms=5, token_ms=0.02)


def session(number):
    """Its prompt grows from 5,000 tokens by 200 a turn."""
    steps = [user(random.Random(number).randbytes(8000).hex())]
    for index in range(TURNS):
        steps += [turn(f"step {index} of {number}", usage=Usage(5000 + 200 * index, 10)), user("Go on.")]
    return trajectory(*steps)


async def agent(client, number, api):
    """Gives its waits for a first token."""
    draws, waits = random.Random(number), []
    for _, messages in session(number).requests():
        await asyncio.sleep(draws.uniform(0.1, 0.5))
        body = chat_body(messages, stream=True)
        if api == "responses":
            items = [{"role": each.role, "content": each.text} for each in messages]
            body = {"model": "m", "stream": True, "input": items}
        sent = time.monotonic()
        async with client.stream("POST", f"/v1/{api}", json=body) as reply:
            times = [time.monotonic() - sent async for _ in reply.aiter_bytes()]
        assert (reply.status_code, reply.headers.get("x-replay-outcome")) == (200, "hit")
        waits.append(times[0])
    return waits


async def agents(port, api):
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
        return await asyncio.gather(*(agent(client, number, api) for number in range(SESSIONS)))


def behind_router(policy, api, folder):
    """Gives the share of prompt tokens that were cached. `pytest -s` also shows the first token's time."""
    logs = store(folder / "logs.jsonl", *map(session, range(SESSIONS)))
    (folder / "engine.toml").write_text(ENGINE.text())
    with ExitStack() as cleanup:
        serve = ["serve", logs, "--engine", folder / "engine.toml"]
        replicas, (port, spare) = [cleanup.enter_context(running_service(serve)) for _ in range(2)], free_ports(2)
        command = [
            *("env", f"PYTHONPATH={TOOLS / 'router'}", sys.executable, "-m", "vllm_router.launch_router"),
            *("--host=127.0.0.1", f"--port={port}", f"--policy={policy}", "--worker-startup-check-interval=1"),
            *("--prometheus-host=127.0.0.1", f"--prometheus-port={spare}"),
            *("--worker-urls", *(replica.url for replica in replicas)),
        ]
        router = cleanup.enter_context(background(log := folder / "router.log", *command))
        wait_for_200(f"http://127.0.0.1:{port}/health", router, log)
        waits = [wait for each in asyncio.run(agents(port, api)) for wait in each]
        hits, asked = (sum(r.metric(f"vllm:prefix_cache_{n}_total") for r in replicas) for n in ("hits", "queries"))
        assert sum(replica.metric("replay_misses_total") for replica in replicas) == 0
    print(f"{api}, {policy}: {hits / asked:.0%} cached, median first token {median(waits) * 1000:.0f} ms")
    return hits / asked


@pytest.mark.parametrize("api", ["responses", "chat/completions"])
def test_the_cache_aware_policy_finds_more_cached_than_round_robin(tmp_path, api):
    assert behind_router("cache_aware", api, tmp_path) > behind_router("round_robin", api, tmp_path) + 0.1
