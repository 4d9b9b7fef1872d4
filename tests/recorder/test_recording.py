"""The recording proxy, before a mock upstream."""

import asyncio
import itertools
import json
import resource
import socket
import sys
import threading
from collections import Counter
from contextlib import ExitStack

import aiohttp
import httpx
import pytest
from msgspec.structs import replace
from support import BASH, chat_body, history, on_one_transport, result, serving, task, text_of, turn, user, wait_until
from upstreams import SSE, Answer, answer_with, mock_upstream

from replay_service.catalog.load import LoadReport, load
from replay_service.dialects import DIALECTS, chat, responses
from replay_service.errors import UserError
from replay_service.process.service import running_service
from replay_service.recorder.calls import Recorder
from replay_service.server.run import bind
from replay_service.trajectory import Message, Reasoning, Text, ToolCall, Turn, Usage

pytestmark = pytest.mark.usefixtures("transport")
A = task("a")
ASK = {"model": "m", "messages": [{"role": "user", "content": "# Task: a"}], "input": "# Task: a"}
RICH = Turn(
    (Reasoning("hm", "sig"), Text("é\u2028"), ToolCall("c", "bash", '{"a":   1}')), "tool_calls", Usage(9, 5, 4, 2, 1)
)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "recording.jsonl"


@pytest.fixture
def record(output):
    with ExitStack() as stack:

        def start(answer, suffix="", **options):
            upstream = stack.enter_context(mock_upstream(answer))
            return stack.enter_context(serving(upstream=upstream.url + suffix, output=output, **options)), upstream.seen

        yield start


def recorded(path):
    return list(load([path], LoadReport())) if path.read_bytes().count(b"\n") > 1 else []


def by_count(seen):
    body = seen.json()
    return answer_with(A.turns[sum(m["role"] == "assistant" for m in body["messages"])], body.get("stream"))


@pytest.mark.parametrize("dialect", DIALECTS[:3], ids=lambda dialect: dialect.name)
@pytest.mark.parametrize("stream", [True, False])
def test_a_call_is_relayed_unchanged_and_recorded_with_its_times(record, output, dialect, stream):
    answer = answer_with(RICH, stream, dialect)
    answer.headers = {**answer.headers, "x-request-id": "7"}
    proxy, seen = record(lambda _: answer)
    body = json.dumps({**ASK, "stream": stream}, indent=3).encode()
    response = proxy.http.post(f"/runs/r{dialect.path}?beta=true", content=body, headers={"x-custom": "1"})
    assert (response.content, response.headers["x-request-id"]) == (b"".join(answer.chunks), "7")
    assert (seen[0].path, seen[0].body, seen[0].headers["x-custom"]) == (f"{dialect.path}?beta=true", body, "1")
    ((kept,),) = (trajectory.turns for trajectory in recorded(output))
    assert (kept.text, kept.reasoning, kept.usage, kept.finish_reason) == (RICH.text, "hm", RICH.usage, "tool_calls")
    assert kept.calls[0].arguments == ('{"a":1}' if dialect.name == "messages" and not stream else '{"a":   1}')
    assert (kept.timing.first_token is not None, kept.timing.duration > 0) == (stream, True)


@pytest.mark.parametrize(
    ("base", "asked", "sent"),
    [
        ("", "/v1", "/v1"),
        ("/v1/", "/v1", "/v1"),
        ("/v1", "", "/v1"),
        ("/api/v4", "/v1", "/api/v4"),
        ("/x", "/v1", "/x/v1"),
    ],
)
def test_side_routes_reach_the_base_url_with_their_headers(record, output, base, asked, sent):
    proxy, seen = record(lambda _: Answer([b'{"input_tokens": 3}']), base)
    assert proxy.http.get(f"{asked}/models", headers={"authorization": "Bearer k"}).json() == {"input_tokens": 3}
    proxy.http.post(f"{asked}/messages/count_tokens", json=ASK, headers={"x-api-key": "k", "anthropic-beta": "b"})
    assert [request.path for request in seen] == [f"{sent}/models", f"{sent}/messages/count_tokens"]
    assert (seen[0].headers["authorization"], seen[1].headers["anthropic-beta"]) == ("Bearer k", "b")
    assert [trajectory.turns[0].unread for trajectory in recorded(output)] == [True, True]


def test_nothing_is_buffered_and_the_call_is_on_file_before_its_end_is_seen(record, output):
    events, go_on, done = answer_with(RICH, stream=True).chunks, threading.Event(), threading.Event()

    def held():
        yield events[0]
        go_on.wait(20)
        yield from events[1:]
        done.wait(20)

    proxy, _ = record(lambda _: Answer(held(), headers=SSE))
    with proxy.http.stream("POST", "/v1/chat/completions", json=ASK) as response:
        lines = response.iter_lines()
        assert "assistant" in next(lines)
        go_on.set()
        assert "data: [DONE]" in lines
        assert recorded(output)[0].turns[0].usage == RICH.usage
    done.set()


def test_a_client_that_leaves_midway_leaves_no_turn_and_no_stream(record, output):
    events, done = answer_with(RICH, stream=True).chunks, threading.Event()
    proxy, _ = record(lambda _: Answer(itertools.chain(events[:2], iter(lambda: done.wait(20), True)), headers=SSE))
    with proxy.http.stream("POST", "/v1/chat/completions", json=ASK) as response:
        next(response.iter_bytes())
    wait_until(lambda: proxy.metric("replay_active_streams") == 0)
    done.set()
    assert recorded(output) == []


def test_errors_pass_as_they_are(record):
    proxy, _ = record(lambda _: Answer([b"slow down"], 429, {"retry-after": "3"}))
    response = proxy.chat(history(A, 0))
    assert (response.status_code, response.text, response.headers["retry-after"]) == (429, "slow down", "3")


@pytest.mark.parametrize("dialect", DIALECTS[:3], ids=lambda dialect: dialect.name)
def test_a_cut_stream_is_no_turn_and_a_failed_one_is_an_error(record, output, dialect):
    half, error = (
        answer_with(RICH, True, dialect).chunks[:5],
        b'event: error\ndata: {"type":"error","error":{"a":1}}\n\n',
    )
    answers = [Answer(half, headers=SSE, cut=True), Answer(half, headers=SSE), Answer([*half, error], headers=SSE)]
    proxy, _ = record(lambda _: answers.pop(0))
    with pytest.raises(httpx.RemoteProtocolError):
        proxy.http.post(dialect.path, json=ASK)
    assert proxy.http.post(dialect.path, json=ASK).content == b"".join(half)
    assert proxy.http.post(dialect.path, json=ASK).content.endswith(error)
    assert [each.is_error for run in recorded(output) for each in run.turns] == [True]


def test_a_reply_that_cannot_be_read_is_recorded_as_it_came(record, output, caplog):
    proxy, _ = record(lambda _: Answer([b"<html>"]))
    assert proxy.chat(history(A, 0)).text == "<html>"
    assert "recorded as it came" in caplog.text
    with serving(output) as replay:
        assert replay.chat(history(A, 0)).text == "<html>"


def test_an_upstream_that_is_down_is_a_502(output):
    with bind("127.0.0.1", 0) as unused, serving(upstream=f"http://127.0.0.1:{unused.getsockname()[1]}") as proxy:
        assert proxy.chat(history(A, 0)).json()["error"]["code"] == "upstream_failed"


def test_no_credential_reaches_the_file_or_the_log_and_ours_stays_here(record, output, caplog):
    ours, theirs, in_query = "ours-0123456789", "sk-theirs-0123456789", "query-0123456789"
    proxy, seen = record(lambda _: answer_with(turn(f"your key is {theirs}")), api_key=ours)
    headers = {"authorization": f"Bearer {ours}", "x-api-key": theirs}
    printed = [user(f"env: {ours} {theirs} {in_query}")]
    assert theirs in text_of(proxy.chat(printed, f"/v1/chat/completions?key={in_query}", headers))
    assert ours not in str(seen[0].headers)
    assert seen[0].headers["x-api-key"] == theirs
    assert "0123456789" not in output.read_text() + caplog.text
    assert recorded(output)[0].turns[0].rebuilt


def test_the_upstream_key_takes_the_place_of_the_agents(record):
    proxy, seen = record(by_count, api_key="ours", upstream_api_key="real")
    proxy.chat(history(A, 0), headers={"authorization": "Bearer ours"})
    proxy.http.post("/v1/messages", json=ASK, headers={"x-api-key": "ours"})
    assert (seen[0].headers["authorization"], seen[1].headers["x-api-key"]) == ("Bearer real", "real")


def test_a_placeholder_key_is_left_in_the_text(record, output):
    proxy, _ = record(lambda _: answer_with(turn("a placeholder")))
    proxy.chat([user("x")], headers={"authorization": "Bearer placeholder"})
    assert recorded(output)[0].turns[0].text == "a placeholder"


@pytest.mark.parametrize(
    ("transport", "replies"),
    [("asgi", "distinct"), ("direct", "identical"), ("direct", "same ids")],
    indirect=["transport"],
)
def test_200_concurrent_conversations_come_out_as_200_whole_trajectories(record, output, replies):
    serial, turns = itertools.count(), 3

    def answer(seen):
        count = sum(message["role"] == "assistant" for message in seen.json()["messages"])
        mark = count if replies == "identical" else next(serial)
        call_id = "call_0" if replies == "same ids" else f"call_{mark}"
        return answer_with(turn("", call_id, command=f"echo {mark}"), stream=False)

    async def converse(client, name):
        messages = [user(f"# Task: {name}")]
        for _ in range(turns):
            async with client.post("/v1/chat/completions", json=chat_body(messages, tools=[BASH])) as response:
                reply = chat.read_reply(await response.json())
            messages += [reply.as_message(), result(reply.calls[0].id)]
        return tuple(messages[:-1])

    async def crowd():
        async with aiohttp.ClientSession(proxy.url, connector=aiohttp.TCPConnector(limit=0)) as client:
            return await asyncio.gather(*(converse(client, f"t{number % 50}") for number in range(200)))

    proxy, _ = record(answer)
    held = asyncio.run(crowd())
    kept = recorded(output)
    assert Counter((*history(t, -1), t.turns[-1].as_message()) for t in kept) == Counter(held)
    assert [(len(t.turns), t.linear) for t in kept] == [(turns, True)] * 200


def test_the_file_grows_with_the_conversation_even_when_old_outputs_are_dropped(record, output):
    serial = itertools.count()
    proxy, _ = record(lambda _: answer_with(turn("", f"c{next(serial)}")))
    messages, sizes, requests = [Message("system", "s" * 5000), user("# Task: a")], [], []
    for number in range(60):
        requests.append(list(messages))
        reply = chat.read_reply(proxy.chat(messages, tools=[BASH]).json())
        messages += [reply.as_message(), result(f"c{number}", f"{number:03} " * 250)]
        if number >= 5:
            messages[-11] = replace(messages[-11], text="elided")
        sizes.append(output.stat().st_size)
    assert sizes[59] - sizes[49] < 1.05 * (sizes[29] - sizes[19]) < 25_000
    (kept,) = recorded(output)
    assert [request for _, request in kept.requests()] == requests


def test_titles_summaries_thrown_away_replies_and_sub_agents_stay_with_their_run(record, output):
    task_, summary = user("Fix the thing"), "We looked at the files and found the bug."
    delegate = Turn((ToolCall("d", "task", '{"prompt": "Look around"}'),))
    first = [task_, delegate.as_message(), result("d")]
    calls = [
        ([user("Generate a title for this conversation:"), task_], [], turn("A title")),
        ([task_], [BASH], delegate),
        ([user("Look around")], [BASH], turn("Looked")),
        (first, [BASH], turn("no action")),
        ([*first, user("Format error")], [BASH], turn("", "e")),
        ([user("<conversation>\n[User]: Fix the thing\n</conversation>")], [], turn(summary)),
        ([user(f"You are picking up work from a previous agent. It wrote: {summary}")], [], turn("Which bug?")),
        ([user(f"So far: {summary}")], [BASH], turn("Done")),
    ]
    replies = [reply for _, _, reply in calls]
    proxy, _ = record(lambda _: answer_with(replies.pop(0)))
    live = [proxy.chat(messages, tools=tools).json()["choices"] for messages, tools, _ in calls]
    run, sub_agent = recorded(output)
    assert [t.side for t in run.turns] == [True, False, False, False, True, True, False]
    assert (sub_agent.parent_session, run.linear) == (run.session, False)
    with serving(output) as replay:
        assert [replay.chat(m, tools=tools).json()["choices"] for m, tools, _ in reversed(calls)] == live[::-1]


def test_previous_response_id_continues_a_trajectory(record, output):
    serial = itertools.count()
    proxy, _ = record(lambda _: answer_with(turn(f"r{(n := next(serial))}"), False, responses.DIALECT, f"id{n}"))
    first = proxy.http.post("/v1/responses", json={"input": "hello"}).json()
    proxy.http.post("/v1/responses", json={"input": "more", "previous_response_id": first["id"]})
    (kept,) = recorded(output)
    assert [message.text for message in history(kept, 1)] == ["hello", "r0", "more"]


@on_one_transport
def test_after_a_kill_and_a_torn_tail_the_same_file_goes_on(output):
    with mock_upstream(by_count) as upstream:
        command = ["record", "--upstream", upstream.url, "-o", output]
        for number in range(3):
            with running_service(command) as recorder:
                httpx.post(f"{recorder.url}/v1/chat/completions", json=chat_body(history(A, number), stream=True))
                recorder.process.kill()
            with output.open("ab") as file:
                file.write('{"id":"x","turn":{"parts":[{"text":"é'.encode()[:-1])
    (kept,) = recorded(output)
    assert ([t.parts for t in kept.turns], kept.linear) == ([t.parts for t in A.turns], True)


def test_a_foreign_or_busy_file_is_refused_untouched(record, output, tmp_path):
    foreign = tmp_path / "notes.jsonl"
    for content in ('{"a": 1}\n{"b', "my notes"):
        foreign.write_text(content)
        with (
            pytest.raises(UserError, match="replay-service file"),
            serving(upstream="http://127.0.0.1:1", output=foreign),
        ):
            pass
        assert foreign.read_text() == content
    record(by_count)
    with pytest.raises(UserError, match="another process"):
        record(by_count)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_is_loud_and_damages_nothing(output):
    with (
        mock_upstream(by_count) as upstream,
        running_service(["record", "--upstream", upstream.url, "-o", output]) as recorder,
        httpx.Client(base_url=recorder.url) as client,
    ):

        def call(number, **fields):
            return client.post("/v1/chat/completions", json=chat_body(history(A, number), **fields))

        call(0)
        before, (_, hard) = output.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(recorder.process.pid, resource.RLIMIT_FSIZE, (len(before) + 40, hard))
        assert (call(1).status_code, client.get("/readyz").status_code) == (507, 503)
        with pytest.raises(httpx.RemoteProtocolError):
            call(1, stream=True)
        assert "cannot record" in recorder.log()
        assert output.read_bytes() == before
        resource.prlimit(recorder.process.pid, resource.RLIMIT_FSIZE, (hard, hard))
        assert (call(1).status_code, client.get("/readyz").status_code) == (200, 200)
    assert len(recorded(output)[0].turns) == 2


def test_a_call_is_recorded_though_its_client_leaves_while_that_is_under_way(record, output, monkeypatch):
    adding, has_begun = Recorder.adding, threading.Event()

    def until_the_client_has_left(*arguments):
        has_begun.set()
        while not asyncio.current_task().cancelling():
            yield
        yield from adding(*arguments)

    monkeypatch.setattr(Recorder, "adding", until_the_client_has_left)
    proxy, _ = record(by_count)
    body = json.dumps(ASK).encode()
    with socket.create_connection(("127.0.0.1", proxy.port)) as connection:
        connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        assert has_begun.wait(20)
    wait_until(lambda: proxy.metric("replay_active_streams") == 0)
    assert (recorded(output)[0].turns[0].text, proxy.metric("replay_record_failures_total")) == (A.turns[0].text, 0)
