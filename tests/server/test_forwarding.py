"""Going live where the recording ends or stops holding."""

import pytest
from support import history, result, serving, task, text_of, turn, user
from upstreams import answer_with, mock_upstream

from replay_service.catalog.load import LoadReport, load

pytestmark = pytest.mark.usefixtures("transport")
A = task("a", 4)
FAILED = [*history(A, 1)[:-1], result("call_a_0", "returncode: 3")]


@pytest.fixture
def upstream():
    with mock_upstream(lambda seen: answer_with(turn(f"live {len(server.seen)}", "call_a_1"))) as server:
        yield server


def served(response):
    return text_of(response), response.headers["x-replay-outcome"]


def test_only_a_miss_is_paid_for(serve, upstream):
    server = serve(A, on_miss="forward", upstream=upstream.url)
    assert served(server.chat(history(A, 1))) == ("a step 1", "hit")
    assert served(server.chat(FAILED)) == ("a step 1", "diverged")
    assert served(server.chat([user("# Task: new")])) == ("live 1", "forwarded")
    assert (server.metric("replay_misses_total"), server.metric("replay_requests_total", outcome="forwarded")) == (1, 1)


def test_a_run_that_went_live_stays_live_though_the_model_reuses_a_recorded_id(serve, upstream):
    server = serve(A, on_divergence="forward", upstream=upstream.url)
    assert served(server.chat(FAILED)) == ("live 1", "forwarded")
    messages = list(FAILED)
    for number in range(1, 6):  # and past the recording's end
        messages += [turn(f"live {number}", "call_a_1").as_message(), result("call_a_1")]
        assert served(server.chat(messages)) == (f"live {number + 1}", "forwarded")
    assert server.chat([user("# Task: new")]).status_code == 404


def test_the_output_holds_the_whole_run(serve, upstream, tmp_path):
    output = tmp_path / "live.jsonl"
    server = serve(A, on_divergence="forward", upstream=upstream.url, output=output)
    assert [text_of(server.chat(request)) for request in (history(A, 0), FAILED)] == ["a step 0", "live 1"]
    with serving(output) as again:
        assert [served(again.chat(r)) for r in (history(A, 0), FAILED)] == [("a step 0", "hit"), ("live 1", "hit")]


def test_a_run_forked_at_turn_2_has_two_replayed_turns_and_then_live_ones(serve, upstream, tmp_path):
    output = tmp_path / "forked.jsonl"
    server = serve(task("a", 4, instance_id="named"), live_from=2, upstream=upstream.url, output=output)
    live = [*history(A, 2)[:-1], result("call_a_1", "returncode: 3")]
    requests = [history(A, 0), history(A, 1), live]
    for number in range(1, 4):  # and past the recording's end
        requests.append([*requests[-1], turn(f"live {number}", "call_a_1").as_message(), result("call_a_1")])
    assert [text_of(server.chat(request)) for request in requests] == [
        "a step 0",
        "a step 1",
        *(f"live {n}" for n in (1, 2, 3, 4)),
    ]
    assert (server.metric("replay_divergences_total"), server.metric("replay_misses_total")) == (1, 0)
    (run,) = load([output], LoadReport())
    assert (run.instance_id, len(run.turns), run.linear) == ("named", 6, True)


def test_a_run_that_timed_out_is_stopped_at_its_last_turn_and_any_other_misses(serve):
    runs = [task("a", 2, cut_short=True, agent="mini-swe-agent"), task("b", 2)]
    server = serve(*runs, on_end="stop")
    timed_out, finished = (server.chat([*history(run, 1), run.turns[1].as_message(), user("more")]) for run in runs)
    assert ("COMPLETE_TASK" in text_of(timed_out), timed_out.headers["x-replay-outcome"]) == (True, "ended")
    assert (finished.status_code, server.metric("replay_misses_total")) == (404, 1)
