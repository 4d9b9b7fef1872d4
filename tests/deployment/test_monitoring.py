"""Two replicas behind nginx, scraped by a real Prometheus; one is stopped while 200 conversations run."""

import asyncio
import json
import re
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml
from deployment_tools import CHART, NGINX, background, free_ports, run, wait_for_200
from support import ROOT, chat_body, events_of, history, result, store, task, user, wait_until

from replay_service.process.service import running_service
from replay_service.server.metrics import Metrics
from replay_service.trajectory import Message

pytestmark = pytest.mark.deployment

CONVERSATIONS, TURNS, MIDWAY = 200, 10, 4
UNKNOWN, EXHAUSTED, DIVERGED = 50, 30, 20
# Each reply takes over a second, so that traffic goes on while the stopped replica drains.
PACE = ["--time-to-first-token", "200", "--inter-token-time", "80"]
ENGINE = ROOT / "docs/example/llama-70b.toml"
RULES = CHART / "files/alerts.yml"
PANELS = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


class Prometheus:
    def __init__(self, client):
        self.http = client

    def query(self, expression, **parameters):
        answer = self.http.get("/api/v1/query", params={"query": expression, **parameters}).json()
        assert answer["status"] == "success", answer
        return answer["data"]["result"]

    def totals(self, counter, label):
        """Over all replicas, those that are gone included."""
        series = self.query(f"sum by ({label}) (max_over_time({counter}[1h])) > 0")
        return {one["metric"][label]: float(one["value"][1]) for one in series}


class Traffic:
    def __init__(self, url):
        self.url = url
        self.right = Counter()  # by the replica, or replicas, that nginx tried
        self.at_midway = asyncio.Barrier(CONVERSATIONS + 1)
        self.go_on, self.stopped = asyncio.Event(), asyncio.Event()

    async def call(self, client, messages, outcome, recorded=None):
        response = await client.post("/v1/chat/completions", json=chat_body(messages, stream=True))
        assert response.headers.get("x-replay-outcome") == outcome, response.text
        if recorded:
            deltas = [choice["delta"] for event in events_of(response.content) for choice in event["choices"]]
            calls = [call["function"].get("arguments", "") for delta in deltas for call in delta.get("tool_calls", ())]
            assert "".join(delta.get("content") or "" for delta in deltas) == recorded.text
            assert "".join(calls) == "".join(call.arguments for call in recorded.calls)
            assert response.content.rstrip().endswith(b"data: [DONE]")
            self.right[response.headers["x-replica"]] += 1

    async def converse(self, index, recording):
        # Nothing is planted during the drain: what a replica counts after its last scrape reaches no Prometheus.
        async with httpx.AsyncClient(base_url=self.url, trust_env=False, verify=False, timeout=60) as client:
            if index < UNKNOWN:
                await self.call(client, [user("# Task: unknown")], "miss")
            for number, recorded in enumerate(recording.turns):
                messages, outcome = list(history(recording, number)), "hit"
                if number == 1 and index < DIVERGED:
                    messages[-1], outcome = result(messages[-1].call_id, "returncode: 1\nno"), "diverged"
                if number == MIDWAY:
                    await self.at_midway.wait()
                    await self.go_on.wait()
                if number == TURNS - 1:
                    await self.stopped.wait()
                await self.call(client, messages, outcome, recorded)
            if index < EXHAUSTED:
                await self.call(client, [*messages, Message("assistant", recorded.text), user("Go on.")], "miss")

    async def stop_midway(self, replica, prometheus):
        def scraped():
            return sum(prometheus.totals("replay_requests_total", "outcome").values())

        await self.at_midway.wait()
        await asyncio.to_thread(wait_until, lambda: scraped() == CONVERSATIONS * MIDWAY + UNKNOWN)
        self.go_on.set()
        await asyncio.to_thread(wait_until, lambda: replica.metric("replay_active_streams") >= 20)
        replica.process.terminate()
        self.in_flight = await asyncio.to_thread(replica.metric, "replay_active_streams")
        await asyncio.to_thread(replica.process.wait, 40)
        self.stopped.set()

    async def run(self, recordings, replica, prometheus):
        async with asyncio.timeout(120), asyncio.TaskGroup() as tasks:
            tasks.create_task(self.stop_midway(replica, prometheus))
            for index, recording in enumerate(recordings):
                tasks.create_task(self.converse(index, recording))


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    recordings = [task(f"t{index}", TURNS) for index in range(CONVERSATIONS)]
    path = store(folder / "runs.jsonl", *recordings)
    with ExitStack() as cleanup:

        def start(name, port, ready, *arguments):
            log = folder / f"{name}.log"
            process = cleanup.enter_context(background(log, name, *arguments))
            wait_for_200(f"http://127.0.0.1:{port}{ready}", process, log)
            return f"http://127.0.0.1:{port}"

        replicas = [cleanup.enter_context(running_service(["serve", path, "--workers", "2", *PACE])) for _ in range(2)]
        addresses = [replica.url.removeprefix("http://") for replica in replicas]
        engine = cleanup.enter_context(running_service(["serve", path, "--engine", ENGINE, "--speed", "100"]))
        front, monitor = free_ports(2)
        (folder / "nginx.conf").write_text(NGINX.format(*addresses, port=front))
        url = start("nginx", front, "/readyz", "-p", folder, "-c", "nginx.conf", "-e", "stderr")

        config = yaml.safe_load((ROOT / "deploy/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(RULES)]
        config["scrape_configs"][0]["static_configs"] = [{"targets": [*addresses, engine.url.removeprefix("http://")]}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        options = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
        base = start("prometheus", monitor, "/-/ready", f"--web.listen-address=127.0.0.1:{monitor}", *options)
        prometheus = Prometheus(cleanup.enter_context(httpx.Client(base_url=base, trust_env=False)))
        wait_until(lambda: len(prometheus.query("up == 1")) == 3, 60)

        traffic = Traffic(url)
        asyncio.run(traffic.run(recordings, replicas[0], prometheus))
        httpx.post(f"{engine.url}/v1/chat/completions", json=chat_body(history(recordings[0], 0)), trust_env=False)
        ended = time.time()
        wait_until(lambda: prometheus.query(f"timestamp(up == 1) > {ended + 2}"))
        yield SimpleNamespace(traffic=traffic, prometheus=prometheus, replicas=replicas, addresses=addresses)


def test_every_reply_is_right_though_a_replica_stops(scene):
    traffic, (stopped, left) = scene.traffic, scene.addresses
    print(f"{traffic.in_flight:.0f} streams in flight at SIGTERM; right replies: {dict(traffic.right)}")
    assert traffic.right.total() == CONVERSATIONS * TURNS
    assert traffic.in_flight > 0
    assert traffic.right[stopped] > CONVERSATIONS * MIDWAY / 3
    assert traffic.right[f"{stopped}, {left}"], "the traffic ended before the port closed"
    assert scene.replicas[0].process.returncode == 0


def test_the_summed_counters_equal_what_was_planted(scene):
    totals = scene.prometheus.totals
    assert totals("replay_misses_total", "reason") == {"unknown_task": UNKNOWN, "exhausted": EXHAUSTED}
    assert totals("replay_divergences_total", "kind") == {"tool_status": DIVERGED}
    assert set(totals("replay_misses_total", "instance")) == set(scene.addresses)


def test_what_was_planted_fires_the_alerts(scene):
    firing = scene.prometheus.query('ALERTS{alertstate="firing"}')
    assert Counter(alert["metric"]["alertname"] for alert in firing) == {"ReplayMisses": 2, "ReplayDivergences": 1}


@pytest.mark.parametrize("query", QUERIES)
def test_a_dashboard_query_is_accepted_and_has_data(scene, query):
    for variable, value in {"$namespace": ".*", "$job": ".*", "$__rate_interval": "2m", "$__range": "30m"}.items():
        query = query.replace(variable, value)
    series = scene.prometheus.query(query)
    assert series
    for label in re.findall(r"^sum by \((\w+)\)", query):
        assert all(label in one["metric"] for one in series)


def test_the_dashboard_and_the_rules_name_only_metrics_that_exist(scene):
    named = set(re.findall(r"(?:replay_|vllm:)\w+", (CHART / "files/dashboard.json").read_text() + RULES.read_text()))
    assert named <= set(scene.prometheus.http.get("/api/v1/label/__name__/values").json()["data"])


def test_promtool_passes_the_rules_and_the_metrics():
    run("promtool", "test", "rules", Path(__file__).with_name("alerts-test.yml"))
    run("promtool", "check", "metrics", stdin=Metrics(1).exposition().decode())


def test_the_docs_name_every_metric_and_alert():
    names = re.findall(r"# TYPE (\S+)", Metrics(1).exposition().decode()) + re.findall(
        r"alert: (\S+)", RULES.read_text()
    )
    page = (ROOT / "docs/metrics.md").read_text()
    assert [name for name in names if f"`{name}`" not in page] == []
