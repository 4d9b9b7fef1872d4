"""Going live where the recording ends or stops holding."""

import pytest
from support import history, result, serving, task, text_of, turn, user
from upstreams import answer_with, mock_upstream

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
