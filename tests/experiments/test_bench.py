"""The load generator. What it measures is checked on given times; the benchmark checks it against a real pace."""

import json
import random
import subprocess
import sys
import threading
from itertools import count

import pytest
import uvloop
from support import catalog_of, result, store, task, trajectory, turn, user
from upstreams import SSE, Answer, answer_with, mock_upstream

from replay_service.cli.bench import _print
from replay_service.dialects import chat
from replay_service.dialects.base import Reply
from replay_service.dialects.rendering import Form, render
from replay_service.errors import UserError
from replay_service.experiments.bench.call import Sample, read_stream
from replay_service.experiments.bench.gaps import parse_gap
from replay_service.experiments.bench.prompts import PromptCounter
from replay_service.experiments.bench.results import is_saturated, times_of
from replay_service.experiments.bench.runner import Bench, BenchPlan, Capacity, endpoint
from replay_service.experiments.bench.sessions import sessions_of
from replay_service.pacing.cache import Rendering
from replay_service.pacing.pieces import split_builtin
from replay_service.pacing.script import Pace
from replay_service.trajectory import Timing, Usage

TASKS = [task(name) for name in "abc"]


def sessions(*trajectories, max_trajectories=None, max_turns=None, template=None):
    with catalog_of(trajectories) as library:
        return sessions_of(library, max_trajectories, max_turns, PromptCounter(split_builtin, template))


def bench(played, now=None, **plan):
    clock = {"now": now} if now else {}
    return uvloop.run(
        Bench(BenchPlan(**{"warmups": 0, "runs": 1, **plan}), played, lambda *_: lambda: None, **clock).run()
    )


def test_a_stream_at_20_ms_a_token_is_measured_at_that_pace():
    recorded = turn("one two three", "c")
    rendering = Rendering.of(render(chat.DIALECT, Reply(recorded, "id", "m"), Form(stream=True), split_builtin))
    paced = Pace(0.3, 0.02).script(rendering, None, "id")
    chunks = [
        (due, rendering.body[start:end])
        for due, start, end in zip(paced.due, [0, *paced.ends], paced.ends, strict=False)
    ]
    sample = Sample(instance="a", turn=0, started=0, request_bytes=1)
    read_stream(chunks, recorded, sample)
    times = times_of([sample])
    assert (times.first_token.p50, times.inter_token.p50, times.inter_token.p99) == (300, 20, 20)
    assert (times.end_to_end.p50, sample.as_recorded) == (300 + 20 * (rendering.tokens - 1), True)


def test_the_command_plays_every_turn_against_our_server(serve, tmp_path):
    server, path = serve(*TASKS, api_key="k"), store(tmp_path / "played.jsonl", *TASKS)
    command = [sys.executable, "-m", "replay_service", "bench", path, "--url", server.url, "--api-key", "k"]
    command += ["--concurrent-sessions", "2", "--runs", "2", "--long-history-bytes", "484"]
    report = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)
    assert [(phase["kind"], len(phase["samples"])) for phase in report["phases"]] == [
        ("warm-up", 6),
        ("run", 9),
        ("run", 9),
    ]
    assert [report["pooled"][name]["calls"] for name in ("all", "short", "long")] == [18, 6, 12]
    assert (report["version"], report["as_recorded"], report["pooled"]["all"]["server"] is not None) == (1, 18, True)
    assert server.metric("replay_requests_total", outcome="hit") == 24
    assert "18 of 18 replies are the recorded ones" in subprocess.run(command, capture_output=True, text=True).stdout


def test_a_replay_service_that_gives_another_reply_is_an_error(serve):
    results = bench(sessions(task("a", tag="mine")), url=serve(task("a")).url)
    assert results.phases[0].errors == {"not the recorded reply (hit)": 1}


def test_histories_grow_in_order_within_the_caps():
    with mock_upstream(lambda _: answer_with(turn("anything"), stream=True)) as mock:
        played = sessions(*TASKS, max_trajectories=2, max_turns=2)
        results = bench(played, url=mock.url, sessions=2, max_output_tokens=7, model="real")
    for name in "ab":
        bodies = [seen.json() for seen in mock.seen if seen.headers["x-replay-instance"] == name]
        assert [len(body["messages"]) for body in bodies] == [2, 4]
        assert bodies[1]["messages"][:2] == bodies[0]["messages"]
        assert (bodies[0]["max_tokens"], bodies[0]["model"], bodies[0]["tools"][0]["function"]) == (
            7,
            "real",
            {"name": "bash", "parameters": {"type": "object"}},
        )
    assert (len(mock.seen), results.as_recorded, results.phases[0].errors) == (4, 0, {})


def fine(**fields):
    return answer_with(turn("x", **fields), stream=True)


def dropped():
    """Has the mock close the connection without a byte."""
    raise ConnectionAbortedError


def once_a_connection(then):
    """Like llama.cpp, it promises to keep a connection and does not. The mock has a thread for each connection."""
    connection = threading.local()

    def answer(_):
        if vars(connection):
            return then()
        connection.used = True
        return fine()

    return answer


@pytest.mark.parametrize("closing", [dropped, lambda: Answer([], 408, {"connection": "close"})])
def test_a_connection_that_the_server_closed_is_neither_an_error_nor_timed(closing):
    lost = []  # by this clock, only finding a connection closed takes time

    def close():
        lost.append(0.5)
        return closing()

    with mock_upstream(once_a_connection(close)) as mock:
        results = bench(sessions(task("a")), lambda: sum(lost), url=mock.url)
    assert [(sample.resent, sample.end_to_end_ms) for sample in results.phases[0].samples] == [
        (False, 0),
        (True, 0),
        (False, 0),
    ]
    assert not results.failed


def test_closed_connections_are_not_a_capacity():
    with mock_upstream(once_a_connection(dropped)) as mock:
        results = bench(sessions(*TASKS), lambda: 0, url=mock.url, capacity=Capacity(None, 4, None, None))
    assert (results.capacity, results.failed) == (4, False)


def test_a_request_that_is_dropped_on_a_new_connection_or_after_a_while_has_failed():
    with mock_upstream(lambda _: dropped()) as mock:
        assert (bench(sessions(task("a")), url=mock.url).failed, len(mock.seen)) == (True, 1)
    with mock_upstream(once_a_connection(dropped)) as mock:
        results = bench(sessions(task("a")), lambda: 5 * len(mock.seen), url=mock.url)
    assert (results.failed, len(mock.seen)) == (True, 2)


def test_a_stream_that_breaks_off_is_not_sent_again():
    with mock_upstream(once_a_connection(lambda: Answer(fine().chunks[:1], headers=SSE, cut=True))) as mock:
        assert (bench(sessions(task("a")), url=mock.url).failed, len(mock.seen)) == (True, 2)


@pytest.mark.parametrize(
    ("status", "failing_calls", "reason"),
    [
        # The steps are calls 0 and 1-2. Then the failed session is tried alone (3), and the step again (4-5).
        (400, {1}, "HTTP 400 does not come from load"),
        (500, {0}, "HTTP 500 came with only one session under way"),
        (500, {1, 3}, "fails alone too, with HTTP 500"),
        (500, {1}, "HTTP 500 did not come again at the same load"),
        (500, {1, 4}, None),
        (429, {1}, None),
    ],
)
def test_only_an_error_that_comes_from_load_is_a_capacity(status, failing_calls, reason, capsys):
    numbers = count()
    with mock_upstream(lambda _: Answer([b"no"], status) if next(numbers) in failing_calls else fine()) as mock:
        results = bench(sessions(*TASKS, max_turns=1), url=mock.url, capacity=Capacity(None, 8, None, None))
    assert (results.capacity, results.failed) == ((None, True) if reason else (1, False))
    _print(results, counted_prompts=False)
    assert (reason or f"1 sessions. At 2: HTTP {status}") in capsys.readouterr().out.splitlines()[-1]


def test_a_refusal_is_quoted_without_the_key():
    with mock_upstream(lambda _: Answer([b"too long\nfor sk-secret"], 400)) as mock:
        [sample] = bench(sessions(task("a")), url=mock.url, api_key="sk-secret").phases[0].samples
    assert sample.error_detail == "too long for [key]"


def template(messages, tools, add_generation_prompt, tokenize):
    lines = [f"tools: {json.dumps(tools)}", *(f"<{message['role']}>\n" + message["content"] for message in messages)]
    return "\n".join([*lines, "<assistant>\n"])


def tokens_of(body):
    return len(
        split_builtin(template([{**m, "content": m["content"] or ""} for m in body["messages"]], body["tools"], 1, 0))
    )


@pytest.mark.parametrize(
    ("ours", "estimate"),
    [(template, False), (None, True), (lambda *_, **__: 1 / 0, True), (lambda *_, **__: "?", True)],
)
def test_a_perfect_prefix_cache_reads_100_percent(ours, estimate, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda size: "ab" * size)
    prompts = [0]

    def caching(seen):
        prompts.append(tokens_of(seen.json()))
        return fine(usage=Usage(prompts[-1], 1, prompts[-2]))

    recorded = trajectory(user("one two three four"), turn("", "c"), result("c"), turn("done"))
    with mock_upstream(caching) as mock:
        cache = bench(sessions(recorded, template=ours), url=mock.url).prefix_cache
    assert (cache.calls, cache.reported_tokens, cache.estimate) == (1, prompts[1], estimate)
    assert cache.expected_tokens == prompts[1]


def test_a_rewritten_history_shares_only_its_start():
    bodies = [
        {"messages": [{"role": "user", "content": text}], "tools": []}
        for text in ("one\ntwo three four\nfive", "one\ntwo three six")
    ]
    first, second = PromptCounter(split_builtin, template).counts(bodies)
    assert [first.tokens, second.tokens] == [tokens_of(body) for body in bodies]
    assert (first.shared, second.shared) == (0, len(split_builtin("tools: []\n<user>\none\ntwo three")))


def test_capacity_stops_at_a_limit_planted_in_a_mock():
    """The mock has room for five calls at once. It holds each step's calls until all have come."""
    barriers = iter([barrier for size in range(1, 7) for barrier in [threading.Barrier(size)] * size])

    def five_at_once(seen):
        return answer_with(turn("x"), stream=True) if next(barriers).wait(20) < 5 else Answer([b"busy"], 503)

    with mock_upstream(five_at_once) as mock:
        results = bench(sessions(*TASKS, max_turns=1), url=mock.url, capacity=Capacity(1, 100, None, None))
    assert (results.capacity, results.phases[-1].over_limit, results.pooled["all"].calls) == (5, "HTTP 503", 5)


def test_capacity_stops_at_a_latency_limit():
    with mock_upstream(lambda _: answer_with(turn("x"), stream=True)) as mock:
        # By this clock the first three calls take no time, and each later one a second.
        def now():
            return max(0, len(mock.seen) - 3)

        results = bench(sessions(*TASKS, max_turns=1), now, url=mock.url, capacity=Capacity(None, 100, 500, None))
    assert ([phase.sessions for phase in results.phases], results.capacity) == ([1, 2, 4], 2)
    assert "first-token" in results.phases[-1].over_limit


def test_saturation_is_a_busy_core_or_late_timers():
    assert [is_saturated(*load) for load in ((0.3, 2), (0.95, 2), (0.3, 80))] == [False, True, True]


def test_gaps():
    draws = random.Random(1)
    assert [parse_gap(text)(draws, 7) for text in ("const:2s", "const:250ms", "exp:0", "recorded")] == [2, 0.25, 0, 7]
    assert all(1 <= parse_gap("uniform:1s..3s")(draws, 0) <= 3 for _ in range(100))
    assert sum(parse_gap("exp:1.5")(draws, 0) for _ in range(2000)) / 2000 == pytest.approx(1.5, rel=0.1)
    for text in ("2s", "const:-1", "uniform:3..1", "exp:x"):
        with pytest.raises(UserError, match="inter-turn-gap"):
            parse_gap(text)


def test_the_recorded_gap_runs_from_a_replys_end_to_the_next_request():
    timed = trajectory(user("x"), turn("a", timing=Timing(100, None, 2)), user("y"), turn("b", timing=Timing(105)))
    assert [step.recorded_gap for step in sessions(timed)[0].steps] == [None, 3]
    with pytest.raises(UserError, match="have none"):
        bench(sessions(*TASKS), url="http://127.0.0.1:1", gap="recorded")


@pytest.mark.parametrize("url", ["http://h:1", "http://h:1/v1/", "http://h:1/v1/chat/completions"])
def test_the_url_may_be_a_host_a_base_or_the_route(url):
    assert endpoint(url) == "http://h:1/v1/chat/completions"
