"""What fails a test that has a recording of its own, and where its calls and keys go."""

import asyncio
import http.client
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from urllib.parse import urlsplit

import httpx
import pytest
import uvloop
from support import turn
from upstreams import Answer, answer_with, mock_upstream

from replay_service.dialects import messages
from replay_service.errors import UserError
from replay_service.testing import replaying
from replay_service.testing.upstreams import named_upstreams

KEY, OTHER_KEY = "sk-" + "a1" * 16, "sk-ant-" + "b2" * 16
CLIENT = """
import http.client, json, os
from urllib.parse import urlsplit

def ask(text, url=None, key=None, **fields):
    connection = http.client.HTTPConnection(urlsplit(url or os.environ["OPENAI_BASE_URL"]).netloc, timeout=20)
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}], **fields})
    headers = {"authorization": f"Bearer {key or os.environ['OPENAI_API_KEY']}"}
    try:
        connection.request("POST", "/v1/chat/completions", body, headers)
        response = connection.getresponse()
        return json.load(response)["choices"][0]["message"]["content"] if response.status == 200 else response.status
    finally:
        connection.close()
"""
exec(CLIENT, client := {})


def ask(service, text, **fields):
    return client["ask"](text, service.url, service.environment["OPENAI_API_KEY"], **fields)


def post(service, route, body):
    headers = {"authorization": f"Bearer {service.environment['OPENAI_API_KEY']}"}
    return httpx.post(service.base_url + route, json=body, headers=headers, trust_env=False, verify=False)


@pytest.fixture
def model(monkeypatch):
    """The environment leads to it. It answers from its `script`, and then never says the same twice."""
    numbers = count()

    def answer(seen):
        if seen.headers.get("authorization") != f"Bearer {KEY}":
            return Answer([b"{}"], 401)
        return server.script.pop(0) if server.script else answer_with(turn(f"reply {next(numbers)}"))

    with mock_upstream(answer) as server:
        server.script = []
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        yield server


@pytest.fixture
def run(tmp_path, model):
    def run(*prompts, record="once", fields=None, **options):
        with replaying(tmp_path / "calls.json", record=record, **options) as service:
            return [ask(service, prompt, **fields or {}) for prompt in prompts]

    return run


def test_each_call_is_due_as_often_as_it_was_recorded(run, model):
    assert run("Is it safe?", "Go") == run("Is it safe?", "Go") == ["reply 0", "reply 1"]
    with pytest.raises(AssertionError, match=r"(?s)calls not made: 1.*Is it safe\?.*play_all=False"):
        run("Go")
    with pytest.raises(AssertionError, match=r"(?s)misses: 2\).*more often than recorded, which was once"):
        run("Is it safe?", "Go", "Go", "Go")
    assert run("Go", "Go", play_all=False) == ["reply 1"] * 2
    extra = ["reply 0", "reply 1", "reply 2"]
    assert run("Is it safe?", "Go", "Go", record="new") == run("Is it safe?", "Go", "Go") == extra
    assert len(model.seen) == 3


def test_a_failure_names_the_argument_that_allows_the_change(run):
    run("Due 2027-03-09", "Due 2027-03-04", fields={"temperature": 0})
    with pytest.raises(AssertionError, match=r"(?s)give fresh='dates'.*give ignore_field='temperature'"):
        run("Due 2030-01-01", "Due 2030-01-02", fields={"temperature": 1})
    options = {"fresh": "dates", "ignore_field": "temperature"}
    for first in ("Due 2030-01-01", "Due 2027-03-09"):
        assert run(first, first, **options) == ["reply 0", "reply 1"]


def test_a_fresh_pattern_that_is_added_later_gives_each_prompt_its_own_reply(run):
    assert run("Order #9", "Order #1") == run("Order #3", "Order #4", fresh=r"#\d+") == ["reply 0", "reply 1"]


@pytest.mark.parametrize("step", [0, -100])
def test_equal_calls_keep_their_order_though_the_test_sets_the_clock(run, monkeypatch, step):
    monkeypatch.setattr("time.time", count(1e9, step).__next__)
    assert run(*["Roll"] * 4) == run(*["Roll"] * 4) == [f"reply {number}" for number in range(4)]


def test_calls_that_are_made_together_are_saved_in_a_fixed_order(tmp_path):
    def answer(seen):
        arrived.release()
        together.wait(20)
        return answer_with(turn("Hi"))

    arrived, together = threading.Semaphore(0), threading.Barrier(2)
    with mock_upstream(answer) as upstream, ThreadPoolExecutor() as pool:
        for prompts in ("ab", "ba"):
            with replaying(tmp_path / prompts, record="once", upstream=upstream.url) as service:
                calls = [(pool.submit(ask, service, prompt), arrived.acquire(timeout=20)) for prompt in prompts]
                assert [call.result() for call, _ in calls] == ["Hi", "Hi"]
    assert (tmp_path / "ab").read_bytes() == (tmp_path / "ba").read_bytes()


def test_calls_on_another_route_are_due_in_their_order_too(tmp_path, model):
    def embed(times):
        with replaying(tmp_path / "calls.json", record="once") as service:
            return [post(service, "/embeddings", {"input": "a"}).json() for _ in range(times)]

    model.script += [Answer([b'{"error": "later"}'], 429), Answer([b'{"data": [1]}']), Answer([b'{"data": [2]}'])]
    assert embed(3) == embed(3) == [{"error": "later"}, {"data": [1]}, {"data": [2]}]
    with pytest.raises(AssertionError, match="more often than recorded, which was 3 times"):
        embed(4)


def test_another_api_or_an_invalid_request_is_named(run, tmp_path):
    run("Go")
    with pytest.raises(AssertionError, match="refused: `n` must be 1") as raised:
        run("Go", fields={"n": 3})
    assert "play_all" not in str(raised.value)
    with (
        pytest.raises(AssertionError, match=r"\(unsupported\) at turn 0: .* API chat, and is sent over responses"),
        replaying(tmp_path / "calls.json", record="once") as service,
    ):
        post(service, "/responses", {"model": "m", "input": "Go"})


def test_an_error_keeps_the_headers_by_which_clients_retry(tmp_path, model):
    kept = {"retry-after": "7", "x-should-retry": "false"}
    model.script.append(Answer([b"{}"], 429, {**kept, "retry-after-ms": "\xff", "set-cookie": "private"}))
    for _ in range(2):
        with replaying(tmp_path / "calls.json", record="once") as service:
            body = {"messages": [{"role": "user", "content": "Go"}]}
            error, reply = (post(service, "/chat/completions", body).headers for _ in range(2))
    assert {name: error[name] for name in error if "retry" in name or "cookie" in name} == kept
    assert (len(model.seen), "retry-after" in reply) == (2, False)


def test_a_file_that_would_lack_a_call_is_not_saved(run, model, tmp_path):
    model.script.append(Answer([b"{}"], 403))
    with pytest.raises(AssertionError, match=r"could not be recorded\s+the upstream answered 403"):
        run("Go", "Fall back")
    assert not list(tmp_path.iterdir())


def test_another_providers_key_has_a_stand_in_that_a_later_recording_trades(run, model, tmp_path, monkeypatch):
    run("Go")
    monkeypatch.setenv("OPENROUTER_API_KEY", KEY)
    with replaying(tmp_path / "calls.json", record="none", play_all=False) as service:
        stand_in = service.environment["OPENROUTER_API_KEY"]
    with replaying(tmp_path / "other.json", record="once") as service:
        assert (stand_in == KEY, client["ask"]("Go", service.url, stand_in)) == (False, "reply 1")


def test_errors_replay_in_order_also_where_new_calls_are_recorded(run, model):
    model.script += [Answer([b'{"error": {"message": "no"}}'], status) for status in (429, 500)]
    for mode in ("once", "none", "new"):
        assert run("Go", "Go", "Go", record=mode) == [429, 500, "reply 0"]
    assert len(model.seen) == 3
    model.script += [answer_with(turn("a")), answer_with(turn("b")), Answer([b"{}"], 502), Answer([b"{}"], 503)]
    assert run(*["Go"] * 5, record="all") == run(*["Go"] * 5) == ["a", "b", 502, 503, "reply 1"]


def test_a_file_by_hand_can_hold_an_error(run, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAY_RECORD", "all")  # as when the whole suite is recorded again
    said = [
        {"role": "assistant", "error": {"status": "503", "retry_after": 2}},
        {"role": "assistant", "content": "Back"},
    ]
    (tmp_path / "calls.json").write_text(json.dumps({"messages": [{"role": "user", "content": "Go"}, *said]}))
    assert run("Go", "Go") == [503, "Back"]
    with (
        pytest.raises(AssertionError, match=r"(?s)calls not made: 1.*If the change is meant, edit"),
        replaying(tmp_path / "calls.json", record="once") as service,
    ):
        headers = post(service, "/chat/completions", {"messages": [{"role": "user", "content": "Go"}]}).headers
    assert headers["retry-after"] == "2"


def test_an_injected_fault_does_not_use_up_the_call(run):
    run("Go")
    with pytest.raises(AssertionError, match=r"\(calls not made: 1\)"):
        run("Go", "Go", fault="500=1")


def test_a_stream_that_the_client_leaves_is_recorded_whole(run, model, tmp_path):
    whole, has_left = answer_with(turn("one two three"), stream=True), threading.Event()

    def chunks():
        yield whole.chunks[0]
        has_left.wait(20)
        yield from whole.chunks[1:]

    model.script.append(Answer(chunks(), headers=whole.headers))
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Count"}]}
    with replaying(tmp_path / "calls.json", record="once") as service:
        connection = http.client.HTTPConnection(urlsplit(service.url).netloc, timeout=20)
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"authorization": f"Bearer {KEY}"})
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data:")
        connection.close()
        assert ask(service, "Other") == "reply 0"  # by now the service has seen the client go
        has_left.set()
        assert service.requests[0] == body
    assert run("Count", "Other") == ["one two three", "reply 0"]


def test_each_key_goes_only_to_its_own_api(tmp_path, model):
    with (
        mock_upstream(lambda seen: answer_with(turn("Hi"), dialect=messages.DIALECT)) as other,
        replaying(
            tmp_path / "a.json", record="once", upstream={"anthropic": other.url}, upstream_api_key=OTHER_KEY
        ) as service,
    ):
        assert ask(service, "Go") == "reply 0"
        connection = http.client.HTTPConnection(urlsplit(service.url).netloc, timeout=20)
        body = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello"}]}
        connection.request("POST", "/v1/messages", json.dumps(body), {"x-api-key": service.api_key})
        assert b"Hi" in connection.getresponse().read()
        connection.close()
    assert [OTHER_KEY in str(seen.headers) for seen in (*model.seen, *other.seen)] == [False, True]
    assert KEY not in str(other.seen)


def test_a_vendors_own_url_takes_no_other_vendors_calls():
    assert set(named_upstreams("https://api.openai.com/v1")) == {"chat", "responses"}
    assert set(named_upstreams("https://api.anthropic.com")) == {"messages"}
    assert set(named_upstreams("https://generativelanguage.googleapis.com/v1beta/openai/")) == {"chat", "responses"}
    assert len(named_upstreams("http://127.0.0.1:9/v1")) == 4


@pytest.mark.parametrize("record", ["none", None])
def test_a_connection_to_the_upstream_is_refused_and_fails_the_test(run, model, tmp_path, record):
    run("Go")
    with (
        pytest.raises(AssertionError, match=f"tried to connect to 127.0.0.1:{model.server_port}"),
        replaying(tmp_path / "calls.json", record=record) as service,
    ):
        ask(service, "Go")
        for run_loop in (asyncio.run, uvloop.run):
            with pytest.raises(PermissionError):
                run_loop(asyncio.open_connection("127.0.0.1", model.server_port))
        with pytest.raises(PermissionError):
            client["ask"]("Go")
    assert (len(model.seen), client["ask"]("Go")) == (1, "reply 1")


def test_a_service_of_our_own_is_no_upstream(monkeypatch):
    with replaying() as first:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{first.url}/runs/a/v1")
        with replaying():
            assert httpx.get(f"{first.base_url}/models", trust_env=False, verify=False).is_success


def test_in_ci_nothing_is_recorded_unless_asked(run, model, monkeypatch):
    monkeypatch.setenv("CI", "true")
    with pytest.raises(UserError, match="CI is set"):
        run("Go", record="all")
    monkeypatch.setenv("REPLAY_RECORD", "once")
    assert (run("Go"), len(model.seen)) == (["reply 0"], 1)


def test_run_fails_a_command_that_catches_the_error(tmp_path, model):
    def run(code, *options):
        command = [sys.executable, "-m", "replay_service", "run", "calls.json", *options, "--", sys.executable, "-c"]
        done = subprocess.run([*command, CLIENT + code], cwd=tmp_path, capture_output=True, text=True, timeout=60)
        return done.returncode, done.stdout + done.stderr

    assert run("print(ask('On 2027-01-01'))") == (0, "reply 0\n")
    assert run("ask('Other'); exit(3)", "--record", "all") == (3, "")
    status, output = run("ask('On 2028-02-02')")
    assert (status, "give --fresh dates." in output, len(model.seen)) == (1, True, 2)


THEIR_TESTS = """
import functools, os, pytest
from client import ask
from replay_service.testing import replaying

AT_IMPORT = os.environ["OPENAI_BASE_URL"]
cached = functools.cache(lambda: (os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]))

@pytest.mark.replay
def test_first(replay):
    assert ask(f"Run {os.getpid()}", *cached()).startswith("reply")
    assert replay.requests[0]["model"] == "m"

@pytest.mark.replay
def test_second():
    if not os.environ.get("BUG"):
        assert ask("Guardrail", *cached()).startswith("reply")
    assert ask("Hi", AT_IMPORT).startswith("reply")

@pytest.mark.replay
def test_without_calls():
    pass

@pytest.mark.replay("shared.json", record="new")
@pytest.mark.parametrize("text", ["x", "y"])
def test_shared(text):
    assert ask(text).startswith("reply")

class TestWide:
    @pytest.fixture(scope="class")
    @classmethod
    def wide(cls):
        with replaying("wide.json", record="new") as service:
            yield service

    @pytest.mark.parametrize("text", ["x", "y"])
    def test_it(self, wide, text):
        assert ask(text, wide.url).startswith("reply")

def test_unmarked():
    assert os.environ["OPENAI_BASE_URL"] != AT_IMPORT
"""


@pytest.fixture
def their_pytest(tmp_path, model):
    (tmp_path / "client.py").write_text(CLIENT)
    (tmp_path / "test_theirs.py").write_text(THEIR_TESTS)
    (tmp_path / "pytest.ini").write_text("[pytest]\nreplay_early = true\nreplay_defaults =\n  fresh = Run \\d+\n")

    def their_pytest(expected, *arguments, **variables):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "replay_service.pytest_plugin", *arguments]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=100)
        assert done.stdout.splitlines()[-1].startswith(f"{expected} in"), done.stdout + done.stderr
        return done.stdout

    return their_pytest


def test_the_marker_is_all_the_set_up(their_pytest, tmp_path, model):
    their_pytest("8 passed")
    folder = tmp_path / "recordings/test_theirs"
    assert sorted(path.name for path in folder.iterdir()) == ["test_first.json", "test_second.json"]
    (folder / "test_second.json").rename(folder / "test_gone.json")
    output = their_pytest("5 passed, 3 deselected", "-k", "not y] and not unmarked")
    assert output.split("no test uses")[1].splitlines()[1:-1] == ["recordings/test_theirs/test_gone.json"]
    their_pytest("2 passed, 6 deselected", "-k", "x]", "--replay-record", "all")
    calls = len(model.seen)
    assert "'Guardrail'" in their_pytest("1 failed, 7 passed", BUG="1", CI="1")
    assert (calls, len(model.seen)) == (11, 11)


def test_a_call_in_a_fixtures_teardown_is_due_only_then(their_pytest, tmp_path):
    (tmp_path / "test_late.py").write_text("""
import os, pytest
from client import ask

@pytest.fixture
def farewell(request):
    request.addfinalizer(lambda: request.param and os.environ.get("BUG") or ask("Bye"))

@pytest.mark.replay
@pytest.mark.parametrize("farewell", [False, True], indirect=True)
def test_it(farewell):
    ask("Hi")
""")
    their_pytest("2 passed", "test_late.py")
    assert "'Bye'" in their_pytest("2 passed, 1 error", "test_late.py", BUG="1")


def test_the_marker_finds_a_file_beside_its_test(their_pytest, tmp_path, model):
    (folder := tmp_path / "inner").mkdir()
    said = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Gone"}]
    (folder / "go.json").write_text(json.dumps({"messages": said}))
    test = "@pytest.mark.replay('go.json')\ndef test_it():\n    assert ask('Go') == 'Gone'"
    (folder / "test_inner.py").write_text(f"import pytest\nfrom client import ask\n{test}")
    their_pytest("1 passed", "inner")


@pytest.mark.agents
def test_the_marker_works_under_xdist(their_pytest, tmp_path, model):
    their_pytest("8 passed", "-p", "xdist.plugin", "-n", "2")
    (tmp_path / "recordings/test_theirs/test_gone.json").touch()
    output = their_pytest("8 passed", "-p", "xdist.plugin", "-n", "2", CI="1")
    assert ("test_gone.json" in output, "test_first.json" in output, len(model.seen)) == (True, False, 7)
