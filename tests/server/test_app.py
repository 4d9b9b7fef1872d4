"""`create_app`, as an ordinary ASGI app."""

import asyncio
import gc
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient
from sse_starlette.sse import EventSourceResponse
from support import HAS_DIRECT, TRANSPORT, chat_body, events_of, history, serving, store, task, text_of, turn, user
from upstreams import answer_with, mock_upstream

from replay_service import create_app
from replay_service.errors import UserError
from replay_service.files import journal
from replay_service.server.run import bind
from replay_service.server.transport import ReplyCut

A = task("a", instance_id="org/a")
CHAT = "/v1/chat/completions"
ASK = {**chat_body(history(A, 0)), "input": "# Task: a"}
ROUTES = [CHAT, "/v1/responses", "/v1/messages"]


@pytest.fixture
def path(tmp_path):
    return store(tmp_path / "store.jsonl", A)


def streamed_text(body):
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events_of(body))


def test_the_apis_are_listed_routes():
    client = TestClient(create_app())
    paths = client.get("/openapi.json").json()["paths"]
    assert {*ROUTES, "/v1/messages/count_tokens", "/v1/models", "/healthz", "/metrics"} <= set(paths)
    assert (client.get("/docs").status_code, client.get("/healthz").text) == (200, "ok\n")
    assert "demo__median-1" in client.get("/").text


def test_a_test_client_works_with_a_lifespan_without_one_and_from_threads(path, tmp_path):
    app = create_app(path, inter_token_time=0.1, journal=tmp_path / "j")

    def ask(client):
        return streamed_text(client.post(CHAT, json={**ASK, "stream": True}).content)

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(ask, [TestClient(app)] * 12)) == {"a step 0"}
    for _ in range(2):
        with TestClient(app) as client:
            assert ask(client) == "a step 0"
    assert [call.completed for call in journal.read(tmp_path / "j", pytest.fail)] == [True] * 14


def test_it_works_mounted_and_through_an_asgi_transport(path):
    outer = FastAPI()
    outer.mount("/mock/llm", create_app(path, api_key="k", time_to_first_token=1))

    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(outer), base_url="http://x/mock/llm") as client:
            assert (await client.get("/healthz")).status_code == 200
            assert (await client.post(CHAT, json=ASK)).status_code == 401
            client.headers["authorization"] = "Bearer k"
            assert text_of(await client.post(CHAT, json=ASK)) == "a step 0"
            pinned = await client.post(f"/instances/org%2Fa{CHAT}?x=1", json=chat_body([user("?")], stream=True))
            assert streamed_text(pinned.content) == "a step 0"
            assert (await client.get("/v1/responses")).json()["error"]["code"] == "method_not_allowed"

    asyncio.run(ask())


@pytest.mark.parametrize("route", [*ROUTES, "/chat/completions", f"/runs/r{CHAT}"])
def test_middleware_sees_every_model_call_and_its_reply(path, route):
    app = create_app(path, inter_token_time=0.1)

    @app.middleware("http")
    async def authenticate(request, call_next):
        if "x-user" not in request.headers:
            return JSONResponse({}, 403)
        response = await call_next(request)
        response.headers["x-seen"] = "yes"
        return response

    client = TestClient(app)
    assert client.post(route, json=ASK).status_code == 403
    response = client.post(route, json={**ASK, "stream": True}, headers={"x-user": "u"})
    assert (response.headers["x-seen"], response.headers["x-replay-outcome"], "step" in response.text) == (
        "yes",
        "hit",
        True,
    )


@pytest.mark.parametrize("pace", [0, 0.1])
def test_sse_starlettes_response_carries_the_stream(path, monkeypatch, pace):
    carried, call = [], EventSourceResponse.__call__
    monkeypatch.setattr(EventSourceResponse, "__call__", lambda *given: carried.append(1) or call(*given))
    response = TestClient(create_app(path, inter_token_time=pace)).post(CHAT, json={**ASK, "stream": True})
    assert (streamed_text(response.content), carried) == ("a step 0", [1])


def test_a_cut_reply_never_looks_whole(path):
    with pytest.raises(ReplyCut):
        TestClient(create_app(path, fault=["cut=1"])).post(CHAT, json={**ASK, "stream": True})


def test_it_forwards_without_a_lifespan_and_frees_its_file_with_the_app(path, tmp_path):
    with mock_upstream(lambda seen: answer_with(turn("live"))) as upstream:
        for _ in range(2):  # the second could not open a file that the first still held
            client = TestClient(create_app(path, on_miss="forward", upstream=upstream.url, output=tmp_path / "o.jsonl"))
            assert [text_of(client.post(CHAT, json=chat_body([user(text)]))) for text in "xy"] == ["live"] * 2
            del client
            gc.collect()


def test_a_websocket_gets_426():
    with pytest.raises(Exception) as refusal, TestClient(create_app()).websocket_connect("/v1/responses"):
        pass
    assert refusal.value.status_code == 426


def test_an_option_that_it_cannot_honour_is_refused():
    with pytest.raises(UserError, match="--workers"):
        create_app(workers=2)


@pytest.mark.skipif(not HAS_DIRECT, reason="the direct transport does not know this uvicorn")
@pytest.mark.parametrize("pace", [0, 0.1])
def test_both_transports_send_the_same_bytes(path, monkeypatch, pace):
    def replies(direct):
        monkeypatch.setitem(TRANSPORT, "direct", direct)
        with serving(path, inter_token_time=pace) as server:
            bodies = [{**body, "stream": stream} for body in (ASK, chat_body([user("?")])) for stream in (True, False)]
            responses = [server.http.post(route, json=body) for route in ROUTES for body in bodies]
        framing = ("date", "server-timing", "content-length", "transfer-encoding")
        return [(r.status_code, {k: v for k, v in r.headers.items() if k not in framing}, r.content) for r in responses]

    assert replies(True) == replies(False)


def test_with_an_unknown_uvicorn_serve_says_so_once_and_still_finishes_streams_after_sigterm(path):
    script = "import uvicorn; uvicorn.__version__ = '0.999.0'; from replay_service.cli import main; main()"
    options = ["--port=0", "--log-format=json", "--workers=2", "--inter-token-time=150"]
    command = [sys.executable, "-c", script, "serve", path, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            with httpx.stream("POST", url + CHAT, json={**ASK, "stream": True}, trust_env=False) as response:
                process.send_signal(signal.SIGTERM)
                assert response.read().endswith(b"[DONE]\n\n")
            (line,) = process.communicate(timeout=30)[1].splitlines()
        finally:
            process.kill()
    assert b"does not know uvicorn 0.999.0" in line


def test_it_runs_under_a_plain_asgi_server(path):
    with bind("127.0.0.1", 0) as listener:
        listener.listen()
        app = f"replay_service.create_app({str(path)!r}, inter_token_time=1)"
        script = (
            f"import uvicorn, replay_service; uvicorn.run({app}, fd={listener.fileno()}, http='h11', loop='asyncio')"
        )
        with subprocess.Popen([sys.executable, "-c", script], pass_fds=[listener.fileno()]) as process:
            try:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}{CHAT}"
                response = httpx.post(url, json={**ASK, "stream": True}, trust_env=False, timeout=30)
            finally:
                process.kill()
    assert streamed_text(response.content) == "a step 0"
