import httpx
import openai
import pytest
from support import ManualClock, history, on_one_transport, result, task, text_of, user, wait_until
from upstreams import call

pytestmark = pytest.mark.usefixtures("transport")
A = task("a")
ASK = {"model": "m", "messages": [{"role": "user", "content": "# Task: a"}], "input": "# Task: a"}
ROUTES = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]


@pytest.mark.parametrize(
    ("kind", "types"),
    [
        ("429", ["rate_limit_error", "rate_limit_error", "rate_limit_error"]),
        ("500", ["server_error", "server_error", "api_error"]),
        ("503", ["server_error", "server_error", "overloaded_error"]),
    ],
)
def test_an_error_has_its_apis_shape_and_is_no_miss(serve, kind, types):
    server = serve(A, fault=[f"{kind}=1"])
    responses = [server.http.post(route, json=ASK) for route in ROUTES]
    assert [response.json()["error"]["type"] for response in responses] == types
    for response in responses:
        assert (response.status_code, response.headers["x-replay-outcome"]) == (int(kind), "fault")
        assert ("retry-after" in response.headers) == (kind == "429")
        assert "x-should-retry" not in response.headers
    assert (server.metric("replay_requests_total", outcome="fault"), server.metric("replay_misses_total")) == (3, 0)


def test_gemini_meets_the_same_faults(serve):
    assert call(serve(A, fault=["429=1"]), "gemini", "# Task: a").json()["error"]["status"] == "RESOURCE_EXHAUSTED"
    with pytest.raises(httpx.RemoteProtocolError):
        call(serve(A, fault=["cut=1"]), "gemini", "# Task: a", stream=True)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [True, False])
def test_a_cut_reply_raises_in_the_client(serve, caplog, route, stream):
    server, received = serve(A, fault=["cut=1"]), b""
    with (
        pytest.raises(httpx.RemoteProtocolError),
        server.http.stream("POST", route, json={**ASK, "stream": stream}) as r,
    ):
        for chunk in r.iter_bytes():
            received += chunk
    assert received
    assert not any(ending in received for ending in (b"[DONE]", b"response.completed", b"message_stop"))
    assert caplog.records == []


def test_a_stall_holds_the_second_half_back_and_then_ends_the_reply(serve):
    clock = ManualClock()
    server = serve(A, fault=["stall=1"], stall_time=30_000, clock=clock)
    server.chat([user("# Task: unknown")])  # a connection's first call is dated back by real time
    with server.http.stream("POST", ROUTES[0], json={**ASK, "stream": True}) as response:
        chunks = response.iter_bytes()
        clock.move_to(29)
        assert b"[DONE]" not in next(chunks)
        assert server.metric("replay_active_streams") == 1
        clock.move_to(30)
        assert b"".join(chunks).endswith(b"[DONE]\n\n")
    wait_until(lambda: server.metric("replay_active_streams") == 0)
    assert server.metric("replay_pacing_lag_seconds_sum") == 0


@on_one_transport
def test_the_seed_fixes_which_requests_fail_and_the_rate_holds(serve):
    def statuses(seed):
        server = serve(A, fault=["429=0.1", "503=0.2"], seed=seed)
        return [server.chat(history(A, 0)).status_code for _ in range(300)]

    first = statuses(1)
    assert first == statuses(1) != statuses(2)
    assert (first.count(429), first.count(503)) == (pytest.approx(30, abs=15), pytest.approx(60, abs=20))


def test_retries_end_at_the_recorded_reply_and_only_answered_ones_count_as_divergences(serve):
    server = serve(A, fault=["500=0.8"])
    request = [*history(A, 1)[:-1], result("call_a_0", "returncode: 3")]
    answered = [text_of(r) for r in (server.chat(request) for _ in range(50)) if r.status_code == 200]
    assert set(answered) == {"a step 1"}
    assert server.metric("replay_requests_total", outcome="fault") == 50 - len(answered) > 0
    assert server.metric("replay_divergences_total") == len(answered)


def test_the_sdk_raises_on_a_cut_stream(serve):
    with openai.OpenAI(base_url=serve(A, fault=["cut=1"]).url, api_key="x") as client:
        stream = client.chat.completions.create(model="m", messages=ASK["messages"], stream=True)
        with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
            list(stream)
