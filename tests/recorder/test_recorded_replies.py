"""How a provider's reply is stored, edited and timed, and what the recorder does with odd ones."""

import json
import os
import select
import shutil
import socket
import ssl
import subprocess
import threading

import pytest
from support import ManualClock, chat_body, events_of, serving, text_of, turn, user, wait_until
from upstreams import SSE, Answer, answer_with, call, mock_upstream

from replay_service.catalog.load import LoadReport, load
from replay_service.dialects import DIALECTS, chat, responses
from replay_service.dialects.sse import EventReader
from replay_service.errors import UserError
from replay_service.recorder.replies import ReplyReader
from replay_service.server.run import bind
from replay_service.trajectory import Text, ToolCall, Turn

KEY = "sk-abc-123-secret-part-0123456789"
DONE = b"data: [DONE]\n\n"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "recording.jsonl"


def turns_in(path):
    return [each for run in load([path], LoadReport()) for each in run.turns]


def chunk(delta, finish_reason=None, index=0, **fields):
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    return b"data: %b\n\n" % json.dumps({"id": "chatcmpl-up", "model": "m", "choices": [choice], **fields}).encode()


def record_one(output, answer, api="chat", stream=True, **options):
    with mock_upstream(lambda _: answer) as upstream, serving(upstream=upstream.url, output=output) as proxy:
        call(proxy, api, "Go", stream, **options)
        return proxy.metric("replay_record_failures_total")


def read(content, content_type="text/event-stream"):
    reader = ReplyReader(chat.DIALECT, lambda: 0, 0, 1 << 20)
    reader.start(200, {"content-type": content_type})
    reader.feed(content)
    return reader.turn()


# What is stored


def test_what_each_event_repeats_is_stored_once(output):
    events = [chunk({"content": f" w{n}"}, system_fingerprint="fp_repeated") for n in range(500)]
    record_one(output, Answer([*events, chunk({}, "stop", system_fingerprint="fp_repeated"), DONE], headers=SSE))
    assert (output.read_text().count("fp_repeated"), output.read_text().count("chatcmpl-up")) == (1, 1)
    assert output.stat().st_size < 20 * len(events)


@pytest.mark.parametrize("stream", [True, False])
def test_instructions_and_tools_that_each_response_echoes_do_not_grow_the_file(output, stream):
    echoed = {"instructions": "rule " * 400, "tools": [{"type": "function", "name": "t", "description": "d " * 900}]}

    def answer(seen):
        number = len(seen.json()["input"])
        body = json.loads(answer_with(turn(f"r{number}"), False, responses.DIALECT, f"i{number}").chunks[0]) | echoed
        events = [event.encode() for event in responses.events_of_body(body, True)]
        return Answer(events, headers=SSE) if stream else Answer([json.dumps(body).encode()])

    items, requests = [{"role": "user", "content": "Go"}], []
    with mock_upstream(answer) as upstream:
        for _ in range(2):  # the second recorder takes the file up
            with serving(upstream=upstream.url, output=output) as proxy:
                for _ in range(3):
                    requests.append({"model": "m", "input": items, **echoed})
                    proxy.http.post("/v1/responses", json=requests[-1])
                    items = [
                        *items,
                        {"role": "assistant", "content": f"r{len(items)}"},
                        {"role": "user", "content": "On"},
                    ]
    # Once from the request, and once from the replies.
    assert (output.read_text().count(echoed["instructions"]), output.read_text().count("d " * 900)) == (2, 2)
    with serving(output) as replay:
        for request in requests:
            assert replay.http.post("/v1/responses", json=request).json().items() >= echoed.items()


def test_a_version_1_file_is_taken_up_with_its_runs(output):
    first = {"inputs": [{"type": "message", "role": "user", "text": "Go"}], "parts": [{"type": "text", "text": "old"}]}
    line = json.dumps({"id": "a", "trajectory": {"turns": [first]}}) + "\n"
    output.write_text('{"format":"replay-service","version":1}\n' + line)
    later = [user("Go"), turn("old").as_message(), user("On")]
    with (
        mock_upstream(lambda _: answer_with(turn("new"))) as upstream,
        serving(upstream=upstream.url, output=output) as proxy,
    ):
        proxy.chat(later)
    headers = [f'{{"format":"replay-service","version":{version}}}\n' for version in (1, 3)]
    assert output.read_text().startswith(line.join(headers))
    assert [len(run.turns) for run in load([output], LoadReport())] == [2]
    with serving(output) as replay:
        assert [text_of(replay.chat(messages)) for messages in (later[:1], later)] == ["old", "new"]


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_an_edit_takes_effect_or_is_refused(output, dialect, caplog):
    record_one(output, answer_with(turn("cat"), True, dialect), dialect.name)
    parts, _, wire = output.read_text().partition('"wire"')
    edited_parts, edited_wire = parts.replace('"cat"', '"dog"'), wire.replace('"cat"', '"dog"')
    for content in (f'{edited_parts}"wire"{wire}', f'{edited_parts}"wire"{edited_wire}'):
        output.write_text(content)
        with serving(output) as replay:
            assert dialect.read_reply(call(replay, dialect.name, "Go").json()).text == "dog"
    assert "was edited" in caplog.text
    output.write_text(f'{parts}"wire"{edited_wire}')
    with pytest.raises(UserError, match="change its `parts` instead"), serving(output):
        pass


def test_each_event_is_replayed_at_its_own_time(output):
    clock, go_on = ManualClock(), threading.Semaphore(0)
    times = {"one": 1, " two words": 1.5, " three": 9}

    def paced():
        for text, clock.time in times.items():
            yield chunk({"content": text})
            go_on.acquire(timeout=20)
        yield chunk({}, "stop") + DONE

    body = chat_body([user("Go")], stream=True)
    with (
        mock_upstream(lambda _: Answer(paced(), headers=SSE)) as upstream,
        serving(upstream=upstream.url, output=output, clock=clock) as proxy,
        proxy.http.stream("POST", "/v1/chat/completions", json=body) as response,
    ):
        for _ in filter(None, response.iter_lines()):
            go_on.release()
    clock, content = ManualClock(), json.dumps(body).encode()
    with (
        serving(output, timing="recorded", clock=clock) as replay,
        socket.create_connection(("127.0.0.1", replay.port)) as connection,
    ):
        # A request that came before its connection was accepted would be dated back, by real time.
        wait_until(lambda: connection.getsockname() in [accepted.client for accepted in list(replay.connections)])
        connection.sendall(b"POST /chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content))
        for when, text in [(0.99, ""), (1, "one"), (1.49, ""), (1.5, " two words"), (8.99, ""), (9, " three")]:
            clock.move_to(when)
            replay.http.get("/healthz")  # by its reply, all earlier writes are done
            data = connection.recv(1 << 20) if select.select([connection], [], [], 0)[0] else b""
            assert "".join(event["choices"][0]["delta"].get("content", "") for event in events_of(data)) == text


# Odd replies


def _calls(*fragments):
    return b"".join(chunk({"tool_calls": [fragment]}) for fragment in fragments) + chunk({}, "stop") + DONE


def _fragment(name, arguments, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


@pytest.mark.parametrize(
    ("fragments", "calls"),
    [
        ([_fragment("a", "{}", id=""), _fragment("a", '{"x":1}', id="")], [("a", "{}"), ("a", '{"x":1}')]),
        ([_fragment("a", "{}", index=0), _fragment("b", ""), _fragment(None, "{}")], [("a", "{}"), ("b", "{}")]),
        (
            [_fragment("a", None, id="1"), _fragment("a", '{"x":'), _fragment("a", "{}}"), _fragment("a", "")],
            [("a", '{"x":{}}')],
        ),
        ([_fragment("ba", ""), _fragment("sh", ""), _fragment("", "{}")], [("bash", "{}")]),
    ],
    ids=["no ids", "no index", "repeated name", "name in pieces"],
)
def test_calls_are_told_apart_however_a_server_streams_them(fragments, calls):
    assert [(each.name, each.arguments) for each in read(_calls(*fragments)).calls] == calls


def test_fields_that_a_server_fills_with_empty_values_are_no_parts():
    message = {"content": "Hi", "audio": {"id": "", "expires_at": 0}, "function_call": {"name": "", "arguments": ""}}
    assert read(json.dumps({"choices": [{"message": message}]}).encode(), "application/json").parts == (Text("Hi"),)


def test_a_byte_order_mark_costs_no_event_and_a_broken_event_is_not_passed_over():
    assert read(b"\xef\xbb\xbf" + chunk({"content": "a"}) + chunk({"content": "b"}) + DONE).text == "ab"
    assert read(b'data: {"choices":[{"del\n\n' + chunk({"content": "b"}) + DONE).unread


def test_content_that_is_streamed_as_blocks_is_joined():
    thinking = [{"content": [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]} for text in "ab"]
    body = chat.assemble(
        EventReader().feed(b"".join(map(chunk, [*thinking, {"content": "c"}, {"content": "d"}])) + DONE)
    )
    assert body["choices"][0]["message"]["content"] == [
        {"type": "thinking", "thinking": [{"type": "text", "text": "ab"}]},
        {"type": "text", "text": "cd"},
    ]


@pytest.mark.parametrize(
    ("api", "answer"),
    [
        ("chat", Answer([chunk({"content": "Hi"}), DONE], headers=SSE)),
        ("chat", Answer([chunk({"content": "Hi"}, "stop")], headers=SSE)),
        ("responses", Answer([b'data: {"type":"response.done","response":{"output":[]}}\n\n'], headers=SSE)),
        ("chat", Answer([])),
        ("chat", Answer([], headers=SSE)),
    ],
    ids=["no finish_reason", "no [DONE]", "response.done", "empty", "empty stream"],
)
def test_a_reply_with_an_odd_end_is_replayed_with_it(output, api, answer):
    assert record_one(output, answer, api) == 0
    with serving(output) as replay:
        response = call(replay, api, "Go", stream=True)
    live = b"".join(answer.chunks)
    assert (response.status_code, events_of(response.content)) == (200, events_of(live))
    assert (DONE in response.content) == (DONE in live)


def test_a_stream_that_just_stops_is_logged_and_counted(output, caplog):
    assert record_one(output, Answer([chunk({"content": "Hi"})], headers=SSE)) == 1
    assert "not recorded" in caplog.text


def test_an_output_file_that_is_deleted_fails_the_calls_loudly(output, caplog):
    with (
        mock_upstream(lambda _: answer_with(turn("Hi"))) as upstream,
        serving(upstream=upstream.url, output=output) as proxy,
    ):
        output.unlink()
        assert (call(proxy, "chat", "Go").status_code, proxy.http.get("/readyz").status_code) == (507, 503)
        assert proxy.metric("replay_record_failures_total") == 1
    assert "deleted" in caplog.text


@pytest.mark.parametrize(("padding", "stream"), [(b"\n  \n", False), (b": working\n\n", True)])
def test_keep_alive_padding_is_passed_on_as_it_comes(output, padding, stream):
    answer, seen = answer_with(turn("Hi"), stream), threading.Event()

    def padded():
        yield padding
        yield from answer.chunks if seen.wait(10) else ()

    with (
        mock_upstream(lambda _: Answer(padded(), headers=answer.headers)) as upstream,
        serving(upstream=upstream.url, output=output) as proxy,
        proxy.http.stream("POST", "/v1/chat/completions", json=chat_body([user("Go")], stream=stream)) as response,
    ):
        assert next(chunks := response.iter_bytes()) == padding
        seen.set()
        assert b"".join(chunks) == b"".join(answer.chunks)
    assert [each.text for each in turns_in(output)] == ["Hi"]


def test_a_log_keeps_unknown_blocks_and_refusals(tmp_path):
    novel, log = {"type": "novel_block", "value": 1}, tmp_path / "log.jsonl"
    blocks = [{"type": "thinking", "thinking": "Hm", "signature": "s"}, novel]
    replies = {
        "a": {"content": blocks},
        "b": {"content": None, "refusal": "No"},
        "c": {"content": "x", "finish_reason": "abort"},
    }
    rows = [{"messages": [{"role": "user", "content": p}, {"role": "assistant", **r}]} for p, r in replies.items()]
    log.write_text("\n".join(map(json.dumps, rows)))
    with serving(log) as server:
        assert call(server, "messages", "a").json()["content"] == blocks
        assert call(server, "chat", "b").json()["choices"][0]["message"]["refusal"] == "No"
        assert call(server, "chat", "c").json()["choices"][0]["finish_reason"] == "abort"


# Keys and networks


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_a_key_that_is_streamed_in_pieces_is_left_out(output, dialect):
    reply = Turn((Text(f"It is {KEY}."), ToolCall("c", "bash", json.dumps({"key": KEY}))))
    record_one(output, answer_with(reply, True, dialect), dialect.name, headers={dialect.vendor.key_header: KEY})
    assert "secret" not in output.read_text()
    with serving(output) as replay:
        again = dialect.read_reply(call(replay, dialect.name, "Go").json())
    assert (again.text, json.loads(again.calls[0].arguments)) == ("It is [redacted].", {"key": "[redacted]"})


def test_a_key_in_pieces_in_a_second_choice_is_left_out_too(output):
    events = [chunk({"content": KEY[:14]}, index=1), chunk({"content": "Hi"}), chunk({"content": KEY[14:]}, index=1)]
    record_one(output, Answer([*events, DONE], headers=SSE), headers={"api-key": KEY})
    assert "0123456789" not in output.read_text()


def test_a_key_in_pieces_on_another_route_is_left_out_too(output):
    events = [b'data: {"text":"%b"}\n\n' % piece.encode() for piece in (KEY[:14], KEY[14:])]
    with (
        mock_upstream(lambda _: Answer(events, headers=SSE)) as upstream,
        serving(upstream=upstream.url, output=output) as proxy,
    ):
        proxy.http.post("/v1/completions", json={}, headers={"api-key": KEY})
    assert ("0123456789" in output.read_text(), "[redacted]" in output.read_text()) == (False, True)


def test_a_key_in_the_prompt_takes_the_prompts_token_ids_along_but_not_the_replys(output):
    reply = {"prompt_token_ids": [7], "choices": [{"message": {"content": "Hi"}, "token_ids": [8]}]}
    with (
        mock_upstream(lambda _: Answer([json.dumps(reply).encode()])) as upstream,
        serving(upstream=upstream.url, output=output) as proxy,
    ):
        proxy.chat([user(KEY)], headers={"api-key": KEY})
    assert turns_in(output)[0].wire.body == {**reply, "prompt_token_ids": []}


def test_a_key_in_the_upstreams_query_is_sent_and_shown_nowhere(output, caplog):
    caplog.set_level("DEBUG", "replay_service")
    with (
        mock_upstream(lambda seen: answer_with(turn(seen.path))) as upstream,
        serving(upstream=f"{upstream.url}/v1?key={KEY}", output=output) as proxy,
    ):
        assert KEY in text_of(proxy.chat([user(f"URL={KEY}")]))
        page = proxy.http.get("/").text
    assert "secret" not in output.read_text() + caplog.text + page


def test_the_upstream_is_reached_through_a_proxy_that_a_502_names():
    with bind("127.0.0.1", 0) as unused, mock_upstream(lambda _: answer_with(turn("Hi"))) as company:
        closed = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with serving(upstream=closed, upstream_proxy=company.url.replace("//", "//me:pass@")) as proxy:
            assert text_of(proxy.chat([user("Go")])) == "Hi"
        (seen,) = company.seen
        assert (seen.path, seen.headers["proxy-authorization"]) == (
            f"{closed}/v1/chat/completions",
            "Basic bWU6cGFzcw==",
        )
        with serving(upstream=closed) as proxy:
            assert "--upstream-proxy" in proxy.chat([user("Go")]).json()["error"]["message"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_certificate_in_the_systems_store_is_trusted(tmp_path, monkeypatch):
    key, store = tmp_path / "key", tmp_path / "store"
    store.mkdir()
    make = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    for arguments in ([*make.split(), "-keyout", key, "-out", store / "t.pem"], ["rehash", store]):
        subprocess.run(["openssl", *arguments], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(store / "t.pem", key)
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    with mock_upstream(lambda _: answer_with(turn("Hi")), tls) as upstream:
        for folder, status in [(tmp_path, 502), (store, 200)]:
            monkeypatch.setenv("SSL_CERT_DIR", str(folder))
            with serving(upstream=upstream.url) as proxy:
                assert proxy.chat([user("Go")]).status_code == status
