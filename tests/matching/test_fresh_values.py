"""Ids, folders and dates that are new in each run."""

import json

import pytest
from support import chat_body, events_of, result, serving, trajectory, turn, user
from upstreams import answer_with, mock_upstream

from replay_service.trajectory import ToolCall, Turn

OLD, NEW = "11111111-1111-4111-8111-111111111111", "c2a4e8b0-55aa-4e21-8f03-91be6d3c4a77"
TASK, FIRST = user("Order it, and pay."), turn("", "c1", command="order")


def paying(output, command, **fields):
    return trajectory(TASK, FIRST, result("c1", output), turn(f"Running {command}", "c2", command=command), **fields)


def asked(server, output, **fields):
    return server.chat([TASK, FIRST.as_message(), result("c1", output)], **fields)


def command_in(response):
    return json.loads(response.json()["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])["command"]


@pytest.mark.parametrize(
    ("fresh", "then", "now", "command", "renewed"),
    [
        ("uuids", f"made {OLD}", f"made {NEW}", f"pay {OLD}", f"pay {NEW}"),
        ("tmp", "in /tmp/tmpab12/src/a.py", "in /tmp/run/7/src/a.py", "ls /tmp/tmpab12", "ls /tmp/run/7"),
        ("tmp", "in /tmp/tmpab12/a.py", "in /tmp/tmpzz99/a.py", "cat /tmp/tmpab12/b.py", "cat /tmp/tmpzz99/b.py"),
        (r"order (\S+)", "order ord_8f3k2j", 'order a"b', "pay ord_8f3k2j ord_8f3k2jx", 'pay a"b ord_8f3k2jx'),
    ],
)
def test_a_reply_that_quotes_an_old_value_is_stale_or_gets_the_new_one(serve, fresh, then, now, command, renewed):
    stale = asked(plain := serve(paying(then, command)), now)
    assert (stale.headers["x-replay-outcome"], command_in(stale)) == ("diverged", command)
    assert plain.metric("replay_divergences_total", kind="stale") == 1
    server = serve(paying(then, command), fresh=[fresh], strict=True)
    assert [command_in(asked(server, output)) for output in (now, then, now)] == [renewed, command, renewed]
    assert server.metric("replay_fresh_values_total") == 2


def test_an_id_that_the_model_made_up_or_that_is_still_there_is_not_stale(serve):
    assert asked(serve(paying("took 1 s", f"pay {OLD}")), "took 2 s").headers["x-replay-outcome"] == "hit"
    assert asked(serve(paying(f"{OLD} in 1 s", f"pay {OLD}")), f"{OLD} in 2 s").headers["x-replay-outcome"] == "hit"


def test_values_that_cannot_be_paired_stay_stale(serve):
    server = serve(paying(f"made {OLD}", f"pay {OLD}"), fresh=["uuids"])
    assert asked(server, f"made {NEW} and {NEW}").headers["x-replay-outcome"] == "diverged"


def test_an_error_names_the_fresh_that_would_let_the_request_pass(serve):
    message = asked(serve(paying(f"{OLD} on 2031-05-06", "pay"), strict=True), f"{NEW} on 2031-05-07").text
    assert "give --fresh uuids --fresh dates." in message
    assert "--fresh" not in asked(serve(paying("one", "pay"), strict=True), "two").text


def test_a_handle_is_replaced_only_where_the_agent_takes_one(serve):
    poll = Turn((ToolCall("c2", "write_stdin", '{"session_id": 1000, "yield_time_ms": 1000}'),))
    run = trajectory(TASK, FIRST, result("c1", "Process running with session ID 1000"), poll, agent="codex")
    reply = asked(serve(run, fresh=["agent"], strict=True), "Process running with session ID 4711").json()
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == (
        '{"session_id": 4711, "yield_time_ms": 1000}'
    )
    refusal = asked(serve(run, on_divergence="error"), "Process running with session ID 4711").json()["error"]
    _, stale, *_ = refusal["message"].split("At turn")
    assert "(stale)" in stale and "give --fresh agent." in stale


def test_a_streamed_reply_of_a_provider_gets_the_new_value_and_the_run_goes_on(tmp_path):
    def history(order):
        return [
            TASK,
            FIRST.as_message(),
            result("c1", f"made {order}"),
            turn("", "c2", command=f"pay {order}").as_message(),
            result("c2"),
        ]

    replies = iter([FIRST, turn("", "c2", command=f"pay {OLD}"), turn(f"Paid {OLD}.")])
    with (
        mock_upstream(lambda _: answer_with(next(replies), stream=True)) as model,
        serving(upstream=model.url, output=tmp_path / "r.jsonl") as proxy,
    ):
        for size in (1, 3, 5):
            proxy.http.post("/v1/chat/completions", json=chat_body(history(OLD)[:size], stream=True))
    with serving(tmp_path / "r.jsonl", fresh=["uuids"], strict=True) as server:
        assert command_in(server.chat(history(NEW)[:3])) == f"pay {NEW}"
        events = events_of(server.chat(history(NEW), stream=True).content)
    assert "".join(c["delta"].get("content") or "" for event in events for c in event["choices"]) == f"Paid {NEW}."
