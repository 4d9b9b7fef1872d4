"""The service as a process: signals, workers and logs."""

import json
import os
import resource
import signal
import sys
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
from support import HAS_DIRECT, chat_body, store, task, trajectory, turn, user, wait_until

from replay_service.files import journal
from replay_service.process.service import running_service
from replay_service.server.run import bind

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LONG = {"model": "m", "messages": [{"role": "user", "content": "# Task: long"}]}
WORDS = " word" * 100


@pytest.fixture
def path(tmp_path):
    return store(tmp_path / "store.jsonl", task("a"), trajectory(user("# Task: long"), turn(WORDS)))


def get(service, route):
    return httpx.get(service.url + route, verify=False)


def log_lines(service):
    return [line for line in service.log().splitlines() if HAS_DIRECT or "does not know uvicorn" not in line]


def miss(service):
    body = chat_body([user("# Task: b\u202e\nprivate")])
    assert httpx.post(f"{service.url}/v1/chat/completions", json=body, verify=False).status_code == 404


def children(process):
    return {int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()}


@pytest.mark.parametrize("workers", ["1", "2"])
def test_sigterm_turns_readiness_off_and_lets_streams_finish(path, workers):
    with (
        running_service(["serve", path, "--inter-token-time", "20", "--workers", workers]) as service,
        openai.OpenAI(base_url=service.url, api_key="x") as client,
    ):
        stream = client.chat.completions.create(**LONG, stream=True)
        service.process.terminate()
        wait_until(lambda: get(service, "/readyz").status_code == 503)
        assert get(service, "/healthz").status_code == 200
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == WORDS
        assert (service.process.wait(20), log_lines(service)) == (0, [])


def test_a_reply_that_outlasts_the_grace_is_cut_so_that_sdks_raise(path):
    with (
        running_service(["serve", path, "--inter-token-time", "60000", "--shutdown-grace", "0.2"]) as service,
        openai.OpenAI(base_url=service.url, api_key="x") as gpt,
        anthropic.Anthropic(base_url=service.url, api_key="x") as claude,
    ):
        streams = [
            gpt.chat.completions.create(**LONG, stream=True),
            claude.messages.create(**LONG, max_tokens=1, stream=True),
        ]
        service.process.terminate()
        for stream in streams:
            with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
                list(stream)
        assert service.process.wait(20) == 0
        assert "cutting 2 replies" in service.log()


@linux_only
def test_every_scrape_sums_all_workers_also_after_they_were_killed(path, tmp_path):
    arguments = ["serve", path, "--workers", "2", "--inter-token-time", "60000", "--journal", tmp_path / "j"]
    with running_service(arguments) as service:
        for _ in range(20):
            miss(service)
        wait_until(lambda: len(list(journal.read(tmp_path / "j", print))) == 20)
        with httpx.stream("POST", f"{service.url}/chat/completions", json={**LONG, "stream": True}):
            assert {service.metric("replay_active_streams") for _ in range(5)} == {1}
            killed = children(service.process)
            for pid in killed:
                os.kill(pid, signal.SIGKILL)
            wait_until(lambda: len(children(service.process) - killed) == 2)
        for _ in range(5):
            miss(service)
        names = ("replay_misses_total", "replay_active_streams", "replay_trajectories")
        assert {tuple(map(service.metric, names)) for _ in range(5)} == {(25, 0, 2)}
        assert service.metric("replay_journal_dropped_total") == 1  # the stream. The idle worker lost nothing
    assert len(list(journal.read(tmp_path / "j", (warnings := []).append))) == 25
    assert sum("1 calls are missing" in warning for warning in warnings) == 1


@pytest.mark.parametrize("is_streaming", [True, False])
def test_a_journal_says_whether_a_kill_of_the_whole_service_cost_it_calls(path, tmp_path, is_streaming):
    arguments = ["serve", path, "--inter-token-time", "60000", "--journal", folder := tmp_path / "j"]
    with running_service(arguments) as service, ExitStack() as streams:
        miss(service)
        if is_streaming:
            streams.enter_context(
                httpx.stream("POST", f"{service.url}/chat/completions", json={**LONG, "stream": True})
            )
        httpx.post(f"{service.url}/journal/flush").raise_for_status()
        service.process.kill()
    assert len(list(journal.read(folder, (warnings := []).append))) == 1
    assert ["was killed" in warning for warning in warnings] == [True] * is_streaming


@linux_only
@pytest.mark.skipif(not HAS_DIRECT, reason="only the direct transport asks the kernel")
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("sent_meanwhile", ["the call", "nothing", "another request"])
def test_a_request_that_lay_unread_is_dated_from_its_arrival(path, is_first, sent_meanwhile):
    with running_service(["serve", path]) as service, closing(HTTPConnection(service.url[7:], timeout=20)) as client:
        if not is_first:
            client.request("GET", "/v1/models")
            client.getresponse().read()
        service.process.send_signal(signal.SIGSTOP)
        try:
            if is_first:
                client.connect()
            if sent_meanwhile == "the call":
                client.request("POST", "/chat/completions", json.dumps(LONG))
            elif sent_meanwhile == "another request":
                client.request("GET", "/v1/models")
            time.sleep(1)
        finally:
            service.process.send_signal(signal.SIGCONT)
        if sent_meanwhile == "another request":
            client.getresponse().read()
        if sent_meanwhile != "the call":
            client.request("POST", "/chat/completions", json.dumps(LONG))
        client.getresponse().read()
        assert (service.metric("replay_pacing_lag_seconds_sum") > 0.9) == (sent_meanwhile == "the call")


def test_a_copy_of_the_listener_never_turns_it_blocking():
    with bind("127.0.0.1", 0) as listener, listener.dup():
        assert not os.get_blocking(listener.fileno())


@linux_only
def test_workers_do_not_outlive_a_killed_supervisor(path):
    with running_service(["serve", path, "--workers", "2"]) as service:
        wait_until(lambda: len(children(service.process)) == 2)
        service.process.kill()
        assert service.process.stdout.read() == b""  # ends when the last worker has closed it


@linux_only
def test_the_open_file_limit_is_raised_and_a_miss_is_one_json_line(path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, 1024), hard))
    try:
        with running_service(["serve", path]) as service:
            assert resource.prlimit(service.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)
            miss(service)
            (line,) = map(json.loads, log_lines(service))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert (line["message"], line["reason"], line["instance"]) == ("miss", "unknown_task", "b\u202e")
    assert "private" not in str(line)


@pytest.mark.parametrize(("key", "warned"), [([], True), (["--api-key", "k"], False)])
def test_listening_beyond_loopback_without_a_key_warns(path, key, warned):
    with running_service(["serve", path, "--host", "0.0.0.0", *key]) as service:
        assert ("no --api-key" in service.log()) == warned


def test_options_come_from_the_environment(path):
    with running_service(
        ["serve"], {"REPLAY_PATHS": str(path), "REPLAY_ON_MISS": "stop", "REPLAY_TASK": "a"}
    ) as service:
        assert httpx.post(f"{service.url}/chat/completions", json=LONG).headers["x-replay-outcome"] == "miss"
        assert service.metric("replay_trajectories") == 1
