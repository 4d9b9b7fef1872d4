"""Dealing, which is the default."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from proxied import call, seen, system
from support import ManualClock, chat_body, history, store, task, text_of, trajectory, turn, user

from replay_service.matching import dealing
from replay_service.process.service import running_service

ATTEMPTS = [task("a", tag=str(number)) for number in range(3)]
FIRST = history(ATTEMPTS[0], 0)


def test_replies_come_in_recorded_order_and_again_for_each_run_label(serve):
    server = serve(*ATTEMPTS, on_repeat="next", strict=True)
    dealt = [seen(server.chat(FIRST, headers={"x-replay-run": run})) for run in "xxyxx"]
    assert dealt == [f"a{number} step 0: hit" for number in (0, 1, 0, 2, 0)]
    assert text_of(server.chat(FIRST, headers={"x-replay-attempt": "2"})) == "a2 step 0"


def test_every_attempt_is_served_unless_the_last_is_asked_for(serve):
    dealing, last = serve(*ATTEMPTS), serve(*ATTEMPTS, on_repeat="last")
    assert [text_of(dealing.chat(FIRST))[1] + text_of(last.chat(FIRST))[1] for _ in range(3)] == ["02", "12", "22"]


def test_runs_that_share_a_session_header_get_different_attempts(serve):
    server = serve(*ATTEMPTS)
    assert [text_of(server.chat(FIRST, headers={"x-session-id": "example-0"}))[1] for _ in range(6)] == list("012012")


@pytest.mark.usefixtures("transport")
def test_an_agent_that_hangs_up_and_asks_again_at_once_keeps_its_attempt(serve, monkeypatch):
    monkeypatch.setattr(dealing, "_LEAST_HOLD_SECONDS", 1e-9)  # as when the worker was kept from its core for all of it
    server = serve(*ATTEMPTS, inter_token_time=1000, clock=(clock := ManualClock()))
    for run in "abc":
        with ExitStack() as streams:

            def start(run=run):
                body = chat_body(FIRST, stream=True)
                return streams.enter_context(server.http.stream("POST", f"/runs/{run}/v1/chat/completions", json=body))

            replies = [start() for _ in range(3)]
            replies.pop().close()
            replies.append(start())
            clock.move_to(clock.time + 1000)
            assert [f"call_a{n}_0".encode() in reply.read() for n, reply in enumerate(replies)] == [True] * 3


def test_a_known_agents_attempts_are_dealt_though_each_names_another_host(serve):
    def prompt(host):
        return user(f"Mend it.\nCurrent terminal state:\nroot@{host}:/app#")

    server = serve(*(trajectory(prompt(host), turn(host), agent="terminus-2") for host in "xy"), on_repeat="next")
    assert [seen(server.chat([prompt(host)])) for host in "pq"] == ["x: hit", "y: hit"]


def test_a_session_stays_with_one_recording(serve):
    def attempt(name):
        return trajectory(user("Go"), turn("same"), user("on"), turn(name))

    server, second = serve(attempt("first"), attempt("second"), on_repeat="next"), history(attempt(""), 1)
    for session in "xy":
        server.chat(second[:1], headers={"x-session-id": session})
    assert [text_of(server.chat(second, headers={"x-session-id": s})) for s in "yyx"] == ["second", "second", "first"]


def test_best_of_n_within_one_recorded_session_is_dealt_within_one(proxied):
    request = [system("Be bold."), user("Name it.")]
    server = proxied(*(call(request, name, headers={"x-session-id": "then"}) for name in "abc"), on_repeat="next")
    assert [text_of(server.chat(request, headers={"x-session-id": "now"})) for _ in range(3)] == list("abc")


def test_a_reply_that_did_not_arrive_is_dealt_again(serve):
    server, arrived = serve(*ATTEMPTS, on_repeat="next", fault=["500=0.3", "cut=0.3"]), []
    for _ in range(40):
        try:
            response = server.chat(FIRST)
        except httpx.RemoteProtocolError:
            continue
        arrived += [text_of(response)[1]] if response.status_code == 200 else []
    assert 6 < len(arrived) < 30
    assert "".join(arrived) == ("012" * 10)[: len(arrived)]


def test_counting_tokens_deals_nothing(serve):
    server = serve(*ATTEMPTS, on_repeat="next")
    assert server.http.post("/v1/messages/count_tokens", json=chat_body(FIRST)).json() == {"input_tokens": 100}
    assert text_of(server.chat(FIRST)) == "a0 step 0"


def test_workers_share_one_deal(tmp_path):
    def ask(_):
        return text_of(
            httpx.post(f"{service.url}/chat/completions", json=chat_body(FIRST), trust_env=False, verify=False)
        )

    arguments = ["serve", store(tmp_path / "s.jsonl", *ATTEMPTS), "--on-repeat=next", "--workers=3"]
    with running_service(arguments) as service, ThreadPoolExecutor(6) as threads:
        assert list(Counter(threads.map(ask, range(60))).values()) == [20] * 3
