"""Who is let in, with a key and without one."""

import base64
import re

import pytest
from fastapi.testclient import TestClient
from support import chat_body, serving, store, task, turn, user
from upstreams import answer_with, mock_upstream

from replay_service import create_app
from replay_service.errors import UserError
from replay_service.server.access import Access, check_listening
from replay_service.server.run import run
from replay_service.settings import Settings

CHAT = "/v1/chat/completions"
ASK = chat_body([user("Go")])
OPEN = ("/health", "/healthz", "/readyz", "/metrics")
BROWSER = {"user-agent": "Mozilla/5.0"}


@pytest.fixture(scope="module")
def upstream():
    with mock_upstream(lambda _: answer_with(turn("paid"))) as mock:
        yield mock


@pytest.fixture(scope="module")
def keyless(upstream):
    with serving(upstream=upstream.url, upstream_api_key="real") as server:
        yield server.http


@pytest.mark.parametrize("replays", [True, False], ids=["serve", "record"])
def test_with_a_key_only_reading_health_and_metrics_is_open(tmp_path, upstream, replays):
    path = store(tmp_path / "store.jsonl", task("a"))
    app = create_app(path)
    listed = {*(route.path for route in app.routes), *TestClient(app).get("/openapi.json").json()["paths"]}
    near_misses = [form.format(path) for path in OPEN for form in ("{}/", "{}/x", "/runs/r{}", "/v1{}", "{}%0A")]
    routes = [*(re.sub(r"{\w+}", "m", route) for route in listed), *near_misses, "/v1/files"]
    upstream.seen.clear()
    with serving(*[path] * replays, api_key="k", on_miss="forward", upstream=upstream.url) as server:
        admitted = {
            (method, route)
            for route in routes
            for method in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE")
            if server.http.request(method, route).status_code != 401
        }
    assert {"/recording", "/incidents", CHAT} <= listed
    assert (admitted, upstream.seen) == ({(method, route) for method in ("GET", "HEAD") for route in OPEN}, [])


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "http://other.example:9100", "host": "other.example:9100"},
        {"origin": "http://localhost.other.example", "host": "localhost.other.example"},
    ],
)
def test_without_a_key_another_sites_page_gets_nothing(keyless, upstream, headers):
    upstream.seen.clear()
    asked = [("POST", CHAT), ("POST", "/v1/files"), ("POST", "/healthz"), ("OPTIONS", CHAT), ("GET", "/incidents")]
    assert {keyless.request(*each, json=ASK, headers=headers).status_code for each in asked} == {403}
    assert upstream.seen == []


def test_a_browsers_get_without_an_origin_is_not_relayed_but_a_link_opens_a_page(keyless):
    assert keyless.get("/v1/files", headers={"sec-fetch-site": "cross-site"}).status_code == 403
    assert keyless.get("/v1/files", headers=BROWSER | {"host": "other.example"}).status_code == 403
    assert keyless.get("/", headers=BROWSER | {"sec-fetch-site": "cross-site"}).status_code == 200


def test_pages_need_a_loopback_name_and_agents_may_use_any(keyless):
    foreign = {"host": "host.docker.internal:9100"}
    assert {keyless.get(page, headers=foreign).status_code for page in ("/", "/incidents", "/docs")} == {403}
    assert {keyless.get(path, headers=foreign).status_code for path in ("/v1/models", *OPEN)} == {200}
    assert keyless.post(CHAT, json=ASK, headers=foreign).status_code == 200
    for host in ("localhost:1", "[::1]:1", "LOCALHOST", "127.0.0.1"):
        own = {"host": host, "origin": f"http://{host}"}
        assert (keyless.get("/", headers=own).status_code, keyless.post(CHAT, headers=own).status_code) == (200, 200)


def test_beyond_loopback_pages_open_under_any_name():
    scope = {"path": "/", "method": "GET", "headers": [(b"host", b"replay.example")], "server": ("127.0.0.1", 1)}
    assert Access(Settings(), "0.0.0.0").refusal(scope, True) is None
    assert Access(Settings(), None).refusal(scope, True).status == 403


def test_a_page_may_send_the_key_but_cannot_borrow_the_browsers_password():
    client, page = TestClient(create_app(api_key="k")), {"origin": "https://other.example"}
    password = {"authorization": f"Basic {base64.b64encode(b':k').decode()}"}
    asked = [page | {"authorization": "Bearer k"}, password, page | password]
    assert [client.get("/v1/models", headers=headers).status_code for headers in asked] == [200, 200, 403]


def test_an_upstream_key_is_not_offered_beyond_loopback():
    url = "http://127.0.0.1:1"
    with pytest.raises(UserError, match="needs --api-key"):
        run(Settings(host="0.0.0.0", port=0, upstream=url, upstream_api_key="real"), pytest.fail)
    with pytest.raises(UserError, match="needs --api-key"):
        check_listening(Settings(upstream=f"{url}?key=real"), "::")
    check_listening(Settings(upstream=url, upstream_api_key="real"), "::1")
    check_listening(Settings(upstream=url, upstream_api_key="real", api_key="k"), "::")
    check_listening(Settings(upstream=f"{url}?api-version=1"), "::")
