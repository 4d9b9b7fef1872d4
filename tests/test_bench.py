"""The load generator. What it measures is checked on given times; the benchmark checks it against a real pace."""

import json
import random
import subprocess
import sys
import threading

import pytest
import uvloop
from support import result, store, task, trajectory, turn, user
from upstreams import Answer, answer_with, mock_upstream

from replay_service.dialects import chat
from replay_service.dialects.base import Reply
from replay_service.dialects.rendering import Form, render
from replay_service.errors import UserError
from replay_service.experiments.bench.call import Sample, read_stream
from replay_service.experiments.bench.gaps import parse_gap
from replay_service.experiments.bench.results import is_saturated, times_of
from replay_service.experiments.bench.runner import Bench, BenchPlan, Capacity, endpoint
from replay_service.experiments.bench.sessions import sessions_of
from replay_service.library.index import Library
from replay_service.pacing import script
from replay_service.pacing.pieces import split_builtin
from replay_service.trajectory import Timing, Usage

TASKS = [task(name) for name in "abc"]


def sessions(*trajectories, max_trajectories=None, max_turns=None):
    with Library(trajectories) as library:
        return sessions_of(library, max_trajectories, max_turns, split_builtin)


def bench(played, now=None, **plan):
    clock = {"now": now} if now else {}
    return uvloop.run(
        Bench(BenchPlan(**{"warmups": 0, "runs": 1, **plan}), played, lambda *_: lambda: None, **clock).run()
    )


def test_a_stream_at_20_ms_a_token_is_measured_at_that_pace():
    recorded = turn("one two three", "c")
    events = render(chat.DIALECT, Reply(recorded, "id", "m"), Form(stream=True), split_builtin).events
    paced = script.streamed(events, script.Pace(0.3, 0.02), None, "id")
    chunks = [
        (due, paced.body[start:end]) for due, start, end in zip(paced.due, [0, *paced.ends], paced.ends, strict=False)
    ]
    sample = Sample(instance="a", turn=0, started=0, request_bytes=1)
    read_stream(chunks, recorded, sample)
    times = times_of([sample])
    assert (times.first_token.p50, times.inter_token.p50, times.inter_token.p99) == (300, 20, 20)
    assert (times.end_to_end.p50, sample.as_recorded) == (300 + 20 * (paced.tokens - 1), True)


def test_the_command_plays_every_turn_against_our_server(serve, tmp_path):
    server, path = serve(*TASKS, api_key="k"), store(tmp_path / "played.jsonl", *TASKS)
    command = [sys.executable, "-m", "replay_service", "bench", path, "--url", server.url, "--api-key", "k"]
    command += ["--concurrent-sessions", "2", "--runs", "2", "--long-history-bytes", "500"]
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


def test_prefix_parity_sets_the_shared_prefix_against_the_reported_cache():
    recorded = trajectory(user("one two three four"), turn("", "c"), result("c"), turn("done"))
    with mock_upstream(lambda _: answer_with(turn("x", usage=Usage(9, 1, 3)), stream=True)) as mock:
        cache = bench(sessions(recorded), url=mock.url).prefix_cache
    assert (cache.calls, cache.expected_tokens, cache.reported_tokens) == (1, 4, 3)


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
