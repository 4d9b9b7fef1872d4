"""Two replicas that share a deal through a real Valkey, behind nginx and behind vllm-router."""

import asyncio
import sys
from collections import Counter
from contextlib import ExitStack

import httpx
import pytest
from deployment_tools import NGINX, TOOLS, background, free_ports, wait_for_200
from support import Served, chat_body, history, store, task, text_of, wait_until

from replay_service.process.service import running_service

pytestmark = pytest.mark.deployment

ATTEMPTS = [task("t", 4, tag=f"-{number}") for number in range(64)]


class Scene:
    def __init__(self, folder, cleanup):
        self._folder, self._cleanup = folder, cleanup
        self._valkey_port, self.port, self.spare_port = free_ports(3)
        self.start_valkey()
        # A reply must outlast a slow client's hang-up: one that went out whole is not dealt again.
        pace = ["--time-to-first-token=300", "--inter-token-time=100"]
        options = ["--workers=2", *pace, f"--deals=redis://127.0.0.1:{self._valkey_port}/0"]
        # They load the attempts in opposite orders, as replicas of different ages may.
        paths = [store(folder / "a.jsonl", *ATTEMPTS), store(folder / "b.jsonl", *reversed(ATTEMPTS))]
        self.replicas = [cleanup.enter_context(running_service(["serve", path, *options])) for path in paths]
        self.url = f"http://127.0.0.1:{self.port}"

    def start_valkey(self):
        command = ["valkey-server", "--bind", "127.0.0.1", "--port", str(self._valkey_port), "--save", ""]
        self.valkey = self._cleanup.enter_context(background(log := self._folder / "valkey.log", *command))
        wait_until(lambda: "Ready to accept" in log.read_text())

    def start_front(self, *command):
        process = self._cleanup.enter_context(background(log := self._folder / "front.log", *command))
        wait_for_200(f"{self.url}/health", process, log)


@pytest.fixture
def scene(tmp_path):
    with ExitStack() as cleanup:
        yield Scene(tmp_path, cleanup)


def client_of(url):
    return httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=60)


async def agent(client):
    """Follows whichever attempt it is dealt, to its end. Gives that attempt's number."""
    number = 0
    for turn in range(4):
        reply = await client.post("/v1/chat/completions", json=chat_body(history(ATTEMPTS[number], turn)))
        number = number if turn else int(text_of(reply).split()[0].removeprefix("t-"))
        assert text_of(reply) == ATTEMPTS[number].turns[turn].text
    return number


def test_64_agents_get_64_attempts_also_when_a_replica_stops_midway(scene, tmp_path):
    addresses = [replica.url.removeprefix("http://") for replica in scene.replicas]
    (tmp_path / "nginx.conf").write_text(NGINX.format(*addresses, port=scene.port))
    scene.start_front("nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr")
    stopped = scene.replicas[0]

    async def jobs():
        async with client_of(scene.url) as client:
            whole = await asyncio.gather(*(agent(client) for _ in range(64)))
            assert all(replica.metric("replay_requests_total", outcome="hit") > 64 for replica in scene.replicas)
            early = asyncio.gather(*(agent(client) for _ in range(32)))
            await asyncio.to_thread(wait_until, lambda: stopped.metric("replay_active_streams"))
            stopped.process.terminate()
            during = asyncio.gather(*(agent(client) for _ in range(16)))
            await asyncio.to_thread(stopped.process.wait, 40)
            late = await asyncio.gather(*(agent(client) for _ in range(16)))
            return whole, [*await early, *await during, *late]

    assert [Counter(dealt) for dealt in asyncio.run(jobs())] == [Counter(range(64))] * 2


def test_agents_that_hang_up_and_retry_on_the_other_replica_still_get_64_attempts(scene):
    body = chat_body(history(ATTEMPTS[0], 0), stream=True)

    async def impatient(first, second):
        async with first.stream("POST", "/v1/chat/completions", json=body):
            pass
        return await agent(second)

    async def job():
        async with client_of(scene.replicas[0].url) as one, client_of(scene.replicas[1].url) as other:
            return await asyncio.gather(*(impatient(*pair) for pair in [(one, other), (other, one)] * 32))

    assert Counter(asyncio.run(job())) == Counter(range(64))


def test_a_replica_is_not_ready_while_valkey_is_away(scene):
    with httpx.Client(base_url=scene.replicas[0].url, trust_env=False, verify=False) as client:
        server = Served(0, client)
        assert text_of(server.chat(history(ATTEMPTS[0], 0))) == "t-0 step 0"
        scene.valkey.kill()
        scene.valkey.wait()
        assert [server.chat(history(ATTEMPTS[5], turn)).status_code for turn in (0, 1)] == [503, 200]
        assert "--deals" in client.get("/readyz").text
        scene.start_valkey()
        wait_until(lambda: client.get("/readyz").status_code == 200)
        assert server.chat(history(ATTEMPTS[0], 0)).status_code == 200


def test_vllm_router_forwards_a_run_to_both_replicas(scene):
    scene.start_front(
        *("env", f"PYTHONPATH={TOOLS / 'router'}", sys.executable, "-m", "vllm_router.launch_router"),
        *("--host=127.0.0.1", f"--port={scene.port}", "--policy=round_robin", "--worker-startup-check-interval=1"),
        *("--prometheus-host=127.0.0.1", f"--prometheus-port={scene.spare_port}"),
        *("--worker-urls", *(replica.url for replica in scene.replicas)),
    )

    async def run():
        async with client_of(scene.url) as client:
            await agent(client)

    asyncio.run(run())
    assert [replica.metric("replay_requests_total", outcome="hit") for replica in scene.replicas] == [2, 2]
