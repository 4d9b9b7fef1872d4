"""Every route, and all that a request can hold: recorded before a mock upstream, and then served."""

import json
from contextlib import contextmanager, suppress

import httpx
import pytest
import zstandard
from google.genai import errors as google_errors
from google.genai import types as google_types
from sdk_readers import Sdks
from support import events_of, serving, task, text_of, trajectory, turn, user
from upstreams import SSE, Answer, answer_with, call, mock_upstream

from replay_service.catalog.load import LoadReport, load
from replay_service.dialects import DIALECTS, gemini, responses

A = task("a")
DIALECT_OF = {dialect.name: dialect for dialect in DIALECTS}
GEMINI_ASK = {"contents": [{"role": "user", "parts": [{"text": "# Task: a"}]}]}


@pytest.fixture
def output(tmp_path):
    return tmp_path / "recording.jsonl"


@contextmanager
def recording(output, *answers, base=""):
    waiting = list(answers)
    with (
        mock_upstream(lambda _: waiting.pop(0)) as upstream,
        serving(upstream=upstream.url + base, output=output) as proxy,
    ):
        proxy.seen = upstream.seen
        yield proxy


def turns_in(path):
    return [each for run in load([path], LoadReport()) for each in run.turns]


def as_json(value, status=200):
    return Answer([json.dumps(value).encode()], status)


def _asking(block, field="messages"):
    return {"model": "m", field: [{"role": "user", "content": [block]}]}


def _after(item):
    return {"model": "m", "input": [{"role": "user", "content": "Go"}, item, {"role": "user", "content": "And?"}]}


HISTORIES = {
    "chat image": ("chat", lambda x: _asking({"type": "image_url", "image_url": {"url": f"data:,{x * 400}"}})),
    "messages image": ("messages", lambda x: _asking({"type": "image", "source": {"data": x * 400}})),
    "responses file": ("responses", lambda x: _asking({"type": "input_file", "file_id": x}, "input")),
    "gemini image": ("gemini", lambda x: {"contents": [{"parts": [{"inline_data": {"data": x * 400}, "text": None}]}]}),
    "unknown item": ("responses", lambda x: _after({"type": "novel", "value": x})),
    "item_reference": ("responses", lambda x: _after({"type": "item_reference", "id": x})),
    "conversation": ("responses", lambda x: {"model": "m", "input": "Go", "conversation": x}),
}


def test_requests_that_differ_only_in_what_is_no_text_get_their_own_replies(output):
    calls = [
        (DIALECT_OF[api], body_with(mark), f"{name} {mark}")
        for name, (api, body_with) in HISTORIES.items()
        for mark in "AB"
    ]
    with recording(output, *(answer_with(turn(text), dialect=dialect) for dialect, _, text in calls)) as proxy:
        for dialect, body, _ in calls:
            proxy.http.post(dialect.path.format(model="m"), json=body)
    assert "A" * 400 not in output.read_text()
    with serving(output) as replay:
        for dialect, body, text in calls:
            response = replay.http.post(dialect.path.format(model="m"), json=body)
            assert (dialect.read_reply(response.json()).text, response.headers["x-replay-outcome"]) == (text, "hit")
        for name, (api, body_with) in HISTORIES.items():
            headers = replay.http.post(DIALECT_OF[api].path.format(model="m"), json=body_with("C")).headers
            assert headers["x-replay-outcome"] in ("miss", "diverged") or "x-replay-drift" in headers, name


def test_a_zstd_body_is_read_and_a_truncated_one_refused(output):
    packed = zstandard.compress(json.dumps({"model": "m", "input": "Hello " * 50}).encode())
    zstd = {"content-encoding": "zstd"}
    with recording(output, answer_with(turn("Hi"), dialect=responses.DIALECT)) as proxy:
        assert proxy.http.post("/v1/responses", content=packed[:-5], headers=zstd).status_code == 400
        proxy.http.post("/v1/responses", content=packed, headers=zstd)
        assert [(s.json()["model"], "content-encoding" in s.headers) for s in proxy.seen] == [("m", False)]
    with serving(output) as replay:
        statuses = [replay.http.post("/v1/responses", content=c, headers=zstd).status_code for c in (packed, b"junk")]
        assert statuses == [200, 400]


VERTEX = "/projects/p/locations/l"
GATEWAY = "/v1/account/gateway"


@pytest.mark.parametrize(
    ("base", "asked", "sent"),
    [
        ("", "/openai/deployments/d/chat/completions?api-version=1", None),
        ("", "/openai/v1/responses", None),
        ("/openai/deployments/d", "/v1/chat/completions", "/openai/deployments/d/chat/completions"),
        ("/openai?api-version=1", "/v1/responses", "/openai/responses?api-version=1"),
        (f"/v1{VERTEX}/endpoints/openapi", "/v1/chat/completions", f"/v1{VERTEX}/endpoints/openapi/chat/completions"),
        ("", f"/v1beta1{VERTEX}/publishers/google/models/g:generateContent", None),
        ("/v1beta/openai/", "/v1/chat/completions", "/v1beta/openai/chat/completions"),
        ("/anthropic", "/v1/messages", "/anthropic/v1/messages"),
        (GATEWAY, f"/v1beta1{VERTEX}/models/e:predict", f"{GATEWAY}/v1beta1{VERTEX}/models/e:predict"),
    ],
)
def test_azure_and_vertex_urls_reach_the_upstream_as_the_agent_used_them(base, asked, sent):
    with recording(None, as_json({}), base=base) as proxy:
        proxy.http.post(asked, json={})
        assert proxy.seen[0].path == (sent or asked)


def test_azure_vertex_and_model_paths_are_served(serve):
    server = serve(A)
    body = {"messages": [{"role": "user", "content": "# Task: a"}]}
    azure = server.http.post("/openai/deployments/d/chat/completions?api-version=1", json=body)
    assert (text_of(azure), azure.json()["model"]) == ("a step 0", "d")
    assert "a step 0" in server.http.post("/openai/v1/responses", json={"input": "# Task: a"}).text
    vertex = server.http.post(f"/v1beta1{VERTEX}/publishers/google/models/g:generateContent", json=GEMINI_ASK)
    assert gemini.read_reply(vertex.json()).text == "a step 0"
    with Sdks(server.url) as sdks:
        assert sdks.openai.models.retrieve("org/x").id == sdks.anthropic.models.retrieve("org/x").id == "org/x"
        assert sdks.google.models.get(model="x").name == "models/x"


def test_other_routes_are_recorded_and_found_by_path_and_body(output):
    completion = Answer([b'data: {"choices":[{"text":"a"}]}\n\n', b"data: [DONE]\n\n"], headers=SSE)
    calls = [
        ("/v1/embeddings", {"input": "a"}, Answer([b'{"data":[0.25]}'])),
        ("/v1/embeddings", {"input": "b"}, Answer([b'{"data":[0.5]}'])),
        ("/v1/search?page_token=1", {}, Answer([b'{"page":1}'])),
        ("/v1/search?page_token=2", {}, Answer([b'{"page":2}'])),
        ("/v1/completions", {"prompt": "a", "stream": True}, completion),
        ("/v1/sessions/s/events", {"events": []}, Answer([b'{"data":[1]}'])),
        ("/v1/logs", {}, Answer([b'{"data":[2]}'])),
        ("/v1/eval/metrics", {}, Answer([b'{"data":[3]}'])),
        ("/v1/responses/compact", {"input": "a"}, Answer([b'{"output":[]}'])),
        (
            "/v1/audio/speech?code=key-0123456789",
            {"input": "a"},
            Answer([b"\xff\x00"], headers={"content-type": "a/b"}),
        ),
    ]
    with recording(output, *(answer for *_, answer in calls), as_json({})) as proxy:
        for path, body, _ in calls:
            proxy.http.post(path, json=body)
        assert proxy.http.post("/api/event_logging/batch", json={"spied": 1}).status_code == 200
    assert not any(text in output.read_text() for text in ("spied", "0123456789"))
    with serving(output) as replay:
        for path, body, answer in calls:
            response = replay.http.post(path, json=body)
            assert response.content == b"".join(answer.chunks)
            assert response.headers["content-type"].startswith(answer.headers["content-type"])
        for path in ("/codex/analytics-events/events", "/api/event_logging/batch"):
            assert replay.http.post(path, json={}).status_code == 404
        assert replay.metric("replay_misses_total") == 0
        assert replay.http.post("/v1/embeddings", json={"input": "c"}).headers["x-replay-outcome"] == "miss"
        assert replay.metric("replay_misses_total", reason="unknown_route") == 1


def test_every_error_but_a_refused_key_is_recorded_and_replayed(output):
    statuses = [400, 402, 404, 408, 413, 422, 429, 500, 529, 401, 403]
    errors = [as_json({"error": {"message": "Over the quota"}}, status) for status in statuses]
    with recording(output, *errors) as proxy:
        live = [call(proxy, "chat", f"prompt {'x' * number}", stream=True) for number in range(len(errors))]
        assert proxy.metric("replay_upstream_errors_total") == len(errors)
    assert [(each.wire.status, each.is_error) for each in turns_in(output)] == [(n, True) for n in statuses[:-2]]
    with serving(output) as replay:
        again = [call(replay, "chat", f"prompt {'x' * number}", stream=True) for number in range(len(errors))]
        assert [(r.status_code, r.json()) for r in again[:-2]] == [(r.status_code, r.json()) for r in live[:-2]]
        assert [r.headers["x-replay-outcome"] for r in again[-2:]] == ["miss"] * 2
        other_api = call(replay, "messages", "prompt ")
        assert (other_api.status_code, other_api.json()["type"]) == (400, "error")


def test_an_error_under_status_200_is_recorded_however_it_is_spelled(output):
    error = b'data: {"error":{"message":"Busy"}}\n\n'
    endings = [
        ("chat", error),
        ("chat", error * 2 + b"data: [DONE]\n\n"),
        ("chat", b'data: {"choices":[{"delta":{},"finish_reason":"error"}]}\n\n'),
        ("chat", b'data: {"object":"error","message":"Busy"}\n\ndata: [DONE]\n\n'),
        ("chat", b'error: {"message":"Busy"}\n\n'),
        ("messages", b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"}}\n\n'),
        ("messages", b"event: error\ndata: Busy\n\n"),
        ("responses", b'event: error\ndata: {"type":"error","code":"server_error"}\n\n'),
        ("responses", b'event: response.failed\ndata: {"type":"response.failed","response":{"output":[]}}\n\n'),
        ("gemini", error),
    ]
    streams = [[*answer_with(turn("a b c d"), True, DIALECT_OF[api]).chunks[:3], end] for api, end in endings]
    answers = [Answer(chunks, headers=SSE, cut=cut) for cut in (False, True) for chunks in streams]
    with recording(output, *answers, as_json({"error": "Busy"}), as_json({"id": "job", "error": "Bad"})) as proxy:
        for number, (api, _) in enumerate(endings * 2):
            with suppress(httpx.RemoteProtocolError):
                call(proxy, api, f"prompt {'x' * number}", stream=True)
        call(proxy, "chat", "whole")
        proxy.http.get("/v1/jobs/job")
    assert [each.is_error for each in turns_in(output)] == [True] * (len(answers) + 1) + [False]
    with serving(output) as replay:
        for number, (api, _) in enumerate(endings):
            assert call(replay, api, f"prompt {'x' * number}", stream=True).content == b"".join(streams[number])


def test_a_background_response_is_replayed_with_its_last_poll(output):
    done = json.loads(answer_with(turn("Ready"), dialect=responses.DIALECT, reply_id="b").chunks[0])
    queued, ask = {**done, "status": "queued", "output": []}, {"model": "m", "input": "Go", "background": True}
    with recording(output, *map(as_json, [queued, queued, done])) as proxy:
        proxy.http.post("/v1/responses", json=ask)
        assert [proxy.http.get("/v1/responses/resp_b").json() for _ in range(2)] == [queued, done]
    with serving(output) as replay:
        assert replay.http.post("/v1/responses", json=ask).json() == queued
        assert replay.http.get("/v1/responses/resp_b").json() == done
        assert replay.http.post("/v1/responses", json={**ask, "stream": True}).status_code == 400
        assert replay.metric("replay_misses_total", reason="unsupported") == 1


def test_gemini_streams_as_events_or_as_one_array(output):
    chunks = events_of(b"".join(answer_with(turn("one two three", "c"), True, gemini.DIALECT).chunks))
    path = "/v1beta/models/live:streamGenerateContent"
    pieces = [b"[", b",\r\n".join(json.dumps(chunk, indent=1).encode() for chunk in chunks), b"]"]
    with recording(output, Answer(pieces)) as proxy:
        assert proxy.http.post(path, json=GEMINI_ASK).json() == chunks
    with serving(output) as replay:
        assert replay.http.post(path, json=GEMINI_ASK).json() == chunks
        assert events_of(replay.http.post(f"{path}?alt=sse", json=GEMINI_ASK).content) == chunks


def test_the_gemini_sdk_goes_through_a_run_with_tools_and_counts_its_tokens(serve):
    server = serve(A, trajectory(user("Other"), turn("x")), api_key="k")
    with Sdks(server.url) as sdks:
        models = sdks.google.models
        assert models.count_tokens(model="m", contents="# Task: a\nFix it.").total_tokens == 100
        session = sdks.google.chats.create(model="m")
        (first,) = [
            c for chunk in session.send_message_stream("# Task: a\nFix it.") for c in chunk.function_calls or ()
        ]
        assert (first.name, first.args) == ("bash", {"command": "ls"})
        answer = {"function_response": {"id": first.id, "name": "bash", "response": {"output": "returncode: 0\nok"}}}
        assert session.send_message(google_types.Part(**answer)).candidates[0].content.parts[0].text == "a step 1"
        assert server.metric("replay_requests_total", api="gemini", outcome="hit") == 2
        with pytest.raises(google_errors.ClientError, match="INVALID_ARGUMENT"):
            models.generate_content(model="m", contents="# Task: unknown")
    path = "/v1beta/models/m:generateContent"
    assert [server.http.post(f"{path}?key={key}", json=GEMINI_ASK).status_code for key in "kx"] == [200, 401]
