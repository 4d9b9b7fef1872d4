"""Routes, keys, and requests that are large, odd or broken."""

import copy
import gzip
import json
import socket
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    BASH,
    chat_body,
    history,
    on_one_transport,
    result,
    serving,
    store,
    task,
    text_of,
    trajectory,
    turn,
    user,
)

pytestmark = pytest.mark.usefixtures("transport")
ROUTES = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
LIMIT = 4 << 20
A = task("a")
FIRST = json.dumps(chat_body(history(A, 0))).encode()


@pytest.fixture(scope="module")
def server(tmp_path_factory, transport):
    odd = trajectory(user("hello"), turn("odd"), instance_id="org/naïve\r\nx: y")
    with serving(store(tmp_path_factory.mktemp("r") / "s.jsonl", A, odd), max_body_bytes=LIMIT) as served:
        yield served


@pytest.mark.parametrize(
    "prefix", ["", "/v1", "/runs/r/v1", "/instances/a", "/runs/r/instances/a/v1", "/instances/a/attempts/0/v1"]
)
def test_routes_answer_under_every_prefix(server, prefix):
    assert text_of(server.chat(history(A, 0), f"{prefix}/chat/completions")) == "a step 0"
    assert server.http.get(f"{prefix}/models").status_code == 200


def test_an_id_stays_text_in_the_url_and_in_headers(server):
    response = server.chat([user("?")], "/instances/org%2Fna%C3%AFve%0D%0Ax:%20y/v1/chat/completions")
    echoed = response.headers["x-replay-instance"]
    assert (text_of(response), echoed) == ("odd", "org/na%C3%AFve%0D%0Ax:%20y")
    assert text_of(server.chat([user("?")], headers={"X-Replay-Instance": echoed})) == "odd"


def test_a_history_over_one_mebibyte_is_served_plain_or_compressed(server):
    body = json.dumps(chat_body([*history(A, 1)[:-1], result("call_a_0", "x" * (3 << 20))])).encode()
    half = len(body) // 2
    forms = [("identity", body), ("gzip", gzip.compress(body)), ("deflate", zlib.compress(body))]
    for encoding, content in [*forms, ("gzip", gzip.compress(body[:half]) + gzip.compress(body[half:]))]:
        assert (
            text_of(server.http.post(ROUTES[0], content=content, headers={"content-encoding": encoding})) == "a step 1"
        )


@pytest.mark.parametrize(
    ("header", "sent"),
    [
        (b"Content-Length: 99999999999", b""),
        (b"Transfer-Encoding: chunked", b"%x\r\n%b" % (LIMIT * 2, b" " * (LIMIT + 1))),
        (b"Content-Length: 1000000\r\nContent-Encoding: gzip", gzip.compress(b" " * (LIMIT * 8))[:-100]),
    ],
    ids=["declared", "chunked", "inflated"],
)
def test_past_the_limit_413_comes_before_the_body_has_ended(server, header, sent):
    with socket.create_connection(("127.0.0.1", server.port), 20) as connection:
        connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\n%b\r\n\r\n%b" % (header, sent))
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_client_that_sends_all_of_a_large_body_reads_its_413(server):
    response = server.http.post(ROUTES[2], content=b" " * (LIMIT * 3))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b'{"messages": [',
        b"[]",
        b"\xff\xfe\xfd",
        b'{"messages":1,"input":1}',
        b'{"messages":[],"input":[]}',
        b'{"messages":[1],"input":[1]}',
        b'{"messages":[{"role":[]}],"input":[{"role":[]}]}',
        b'{"messages":[{"role":"user","content":1}],"input":[{"role":"user","content":1}]}',
        b"[" * 100_000,
        b'{"messages":' + b"[" * 50_000 + b"]" * 50_000 + b"}",
    ],
    ids=range(11),
)
def test_a_broken_body_is_a_counted_400_in_the_apis_shape(server, route, body):
    before = server.metric("replay_requests_total", outcome="invalid")
    response = server.http.post(route, content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert (response.json().get("type") == "error") == route.endswith("messages")
    assert server.metric("replay_requests_total", outcome="invalid") == before + 1


@pytest.mark.parametrize(
    ("encoding", "content", "status"),
    [("gzip", FIRST, 400), ("gzip", gzip.compress(FIRST, mtime=0)[:-9], 400), ("br", FIRST, 415)],
)
def test_a_body_that_cannot_be_inflated_is_refused(server, encoding, content, status):
    assert server.http.post(ROUTES[0], content=content, headers={"content-encoding": encoding}).status_code == status


def test_a_lone_surrogate_nan_and_no_content_type_are_served(server):
    messages = [user("# Task: a\n\ud83d"), history(A, 1)[1], result("call_a_0", "cut \ud83d")]
    response = server.chat(messages, temperature=float("nan"), model="\udc00")
    assert "content-type" not in response.request.headers
    assert text_of(response) == "a step 1"
    assert server.chat([user("# Task: \ud83d")]).status_code == 404


def test_several_choices_are_refused_and_limits_change_nothing(server):
    assert "`n` must be 1" in server.chat(history(A, 0), n=2).text
    assert text_of(server.chat(history(A, 0), n=1, max_tokens=1, stop=["step"])) == "a step 0"


def test_a_huge_model_name_or_id_is_not_echoed(server):
    assert server.chat(history(A, 0), model="m" * 100_000, stream=True).status_code == 400
    missed = server.chat([user("# Task: " + "x" * 100_000)])
    assert (missed.status_code, len(missed.content) < 1000) == (404, True)


def test_a_websocket_upgrade_gets_426_and_other_routes_an_error_in_json(server):
    upgrade = {"connection": "Upgrade", "upgrade": "websocket"}
    assert server.http.get("/v1/responses", headers=upgrade).status_code == 426
    assert server.http.get("/v1/responses").status_code == 405
    assert server.http.post("/v1/embeddings").json()["error"]["code"] == "unknown_route"


def test_the_key_guards_all_but_the_probes(serve):
    guarded = serve(A, api_key="s3cret")
    assert [guarded.http.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
    assert [guarded.http.get(path).status_code for path in ("/", "/v1/models")] == [401] * 2
    assert guarded.http.get("/", auth=("", "s3cret")).status_code == 200
    for headers in ({}, {"authorization": "Bearer s3cre"}, {"x-api-key": b"\xff"}, {"authorization": "Basic a"}):
        assert guarded.chat(history(A, 0), headers=headers).status_code == 401
    for headers in ({"authorization": "Bearer s3cret"}, {"x-api-key": "s3cret", "authorization": "Bearer other"}):
        assert text_of(guarded.chat(history(A, 0), headers=headers)) == "a step 0"


def test_every_series_starts_at_zero(serve):
    fresh = serve(A)
    for reason in ("unknown_task", "exhausted", "side_call", "ambiguous"):
        assert fresh.metric("replay_misses_total", reason=reason) == 0
    for kind in ("tool_status", "history"):
        assert fresh.metric("replay_divergences_total", kind=kind) == 0
    for name in ("requests_total", "active_streams", "tokens_total", "request_duration_seconds_count"):
        assert fresh.metric(f"replay_{name}") == 0
    assert fresh.metric("replay_trajectories") == 1


CALL = {"id": "call_a_0", "name": "bash"}
SOUND_BODIES = {
    ROUTES[0]: chat_body(history(A, 2), stream=True, stream_options={"include_usage": True}, tools=[BASH]),
    ROUTES[1]: {
        "instructions": "be brief",
        "previous_response_id": None,
        "tools": [BASH],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "# Task: a"}]},
            {"type": "reasoning", "summary": [{"text": "hm"}], "encrypted_content": "x"},
            {"type": "function_call", "call_id": "call_a_0", "name": "bash", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "call_a_0", "output": "ok"},
        ],
    },
    ROUTES[2]: {
        "model": "m",
        "system": [{"type": "text", "text": "be brief"}],
        "messages": [
            {"role": "user", "content": "# Task: a"},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, {"type": "tool_use", **CALL}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_a_0", "content": "ok"}]},
        ],
    },
}
ODD_VALUES = [None, True, -1, 1e400, 2**70, "", "\ud800", "assistant", "user", [], [[]], [{}], [None], {}, {"type": 1}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@on_one_transport
@settings(max_examples=600)
@given(st.sampled_from(ROUTES), st.data())
def test_a_mutated_request_gets_a_turn_or_a_clear_error(server, route, data):
    body = copy.deepcopy(SOUND_BODIES[route])
    for _ in range(data.draw(st.integers(1, 3))):
        found = list(places(body))
        holder, key = found[data.draw(st.integers(0, len(found) - 1))]
        if data.draw(st.booleans()) or len(found) == 1 or len(body) == 1:
            holder[key] = copy.deepcopy(data.draw(st.sampled_from(ODD_VALUES)))
        else:
            del holder[key]
    response = server.http.post(route, content=json.dumps(body))
    assert response.status_code in (200, 400, 404)
    assert response.headers["x-replay-turn"] if response.status_code == 200 else response.json()["error"]["message"]
