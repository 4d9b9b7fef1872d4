"""The modes, with the real service. What a saved file looks like is in `test_readable_recordings.py`."""

import os
import subprocess
import sys
from itertools import count

import httpx
import pytest
from support import chat_body, store, task, text_of, trajectory, turn, user
from upstreams import Answer, answer_with, mock_upstream

from replay_service import create_app
from replay_service.errors import UserError
from replay_service.files import recording
from replay_service.files.records import quietly
from replay_service.recorder.takes import Take
from replay_service.settings import Settings
from replay_service.testing import replaying
from replay_service.trajectory import Message, Timing

KEY = "sk-" + "a1" * 16
TOKEN = "ghp_" + "x9" * 18


@pytest.fixture
def upstream(monkeypatch):
    """It wants the real key, and never says the same twice."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    numbers = count()

    def answer(seen):
        if seen.headers["authorization"] != f"Bearer {KEY}":
            return Answer([b"{}"], 401)
        return answer_with(turn(f"reply {next(numbers)}"))

    with mock_upstream(answer) as server:
        yield server


def talk(service, *prompts, system="Be brief."):
    environment, messages = service.environment, [Message("system", system)]
    headers = {"authorization": f"Bearer {environment['OPENAI_API_KEY']}"}
    for prompt in prompts:
        messages.append(user(prompt))
        url, body = environment["OPENAI_BASE_URL"] + "/chat/completions", chat_body(messages)
        response = httpx.post(url, json=body, headers=headers, trust_env=False, verify=False)
        messages.append(Message("assistant", text_of(response) if response.is_success else "failed"))
    return [message.text for message in messages[2::2]]


def replies_in(path):
    return [[turn.text for turn in run.turns] for run in recording.read(quietly(path))]


def test_once_records_and_then_replays_strictly_and_new_adds_only_what_misses(tmp_path, upstream):
    path = tmp_path / "made" / "a.json"
    options = {"upstream": upstream.url, "redact": r"\w+@example\.org"}
    with replaying(path, record="once", **options) as service:
        first = (
            talk(service, "Mail ann@example.org", f"Use {KEY} or {TOKEN}"),
            talk(service, "Roll"),
            talk(service, "Roll"),
        )
    assert first == (["reply 0", "reply 1"], ["reply 2"], ["reply 3"])
    assert not any(secret in path.read_text() for secret in (KEY, TOKEN, "ann@"))

    with (
        pytest.raises(AssertionError, match=r"(?s)drifts: 1.*Be brief.*Be rude.*--replay-record all"),
        replaying(path, record="once", **options) as service,
    ):
        again = talk(service, "Mail bo@example.org", f"Use {KEY} or {TOKEN}".replace(KEY, "[redacted]"))
        rolls = talk(service, "Roll"), talk(service, "Roll")
        refused = talk(service, "Roll", system="Be rude.")
    assert ((again, *rolls), refused, len(upstream.seen)) == (first, ["failed"], 4)

    with replaying(path, record="new", play_all=False, **options) as service:
        assert talk(service, "Mail ann@example.org", "Go on", "More") == ["reply 0", "reply 4", "reply 5"]
        assert (talk(service, "Roll"), talk(service, "Other")) == (["reply 2"], ["reply 6"])
    assert replies_in(path) == [["reply 0", "reply 1", "reply 4", "reply 5"], ["reply 2"], ["reply 3"], ["reply 6"]]


@pytest.mark.parametrize(
    ("mode", "replays", "kept"), [("once", True, None), ("none", True, None), ("new", True, 2), ("all", False, 1)]
)
def test_what_each_mode_does_with_a_file_that_exists(tmp_path, mode, replays, kept):
    path = store(tmp_path / "a.jsonl", task("old"))
    take = Take(path, mode, Settings(upstream="http://127.0.0.1:9"))
    assert (take.replays, take.records) == (replays, kept is not None)
    if take.records:
        take.save(store(tmp_path / "draft", trajectory(user("Hi"), turn("live", timing=Timing(started=1)))))
        assert replies_in(path)[kept - 1 :] == [["live"]]


@pytest.mark.agents
def test_all_records_afresh_unless_the_block_fails(tmp_path, upstream):
    path = store(tmp_path / "a.jsonl", task("old"))
    old = path.read_bytes()
    with pytest.raises(KeyError), replaying(path, record="all", upstream=upstream.url) as service:
        raise KeyError(talk(service, "Hi"))
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (old, [path])
    with replaying(path, record="all", upstream=upstream.url) as service:
        talk(service, "Hi")
    assert replies_in(path) == [["reply 1"]]


@pytest.mark.agents
def test_none_overrides_the_tests_mode_and_never_calls_the_upstream(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("REPLAY_RECORD", "none")
    path = store(tmp_path / "a.jsonl", task("old"))
    with (
        pytest.raises(AssertionError, match="misses: 1"),
        replaying(path, record="all", upstream=upstream.url) as service,
    ):
        talk(service, "Hi")
    with (
        pytest.raises(UserError, match="does not exist"),
        replaying(tmp_path / "b", record="once", upstream=upstream.url),
    ):
        pass
    assert not upstream.seen


def test_a_run_that_got_only_errors_fails_and_saves_nothing(tmp_path):
    with (
        mock_upstream(lambda seen: Answer([b'{"error": {"message": "later"}}'], 429)) as busy,
        pytest.raises(AssertionError, match=r"^the upstream answered only with errors\n"),
        replaying(tmp_path / "a.json", record="once", upstream=busy.url) as service,
    ):
        httpx.post(f"{service.base_url}/chat/completions", json=chat_body([user("Hi")]), trust_env=False)
    assert not list(tmp_path.iterdir())


def test_what_cannot_work_is_refused_before_anything_starts(tmp_path):
    log, missing, url = tmp_path / "log.json", tmp_path / "a.json", "http://127.0.0.1:9"
    log.write_text('{"messages": []}')
    for paths, options, message in [
        ([missing], {"record": "once", "upstream": {"claude": url}}, "knows openai, anthropic"),
        ([missing], {"record": "once", "upstream_api_key": KEY}, "needs one upstream="),
        ([missing], {"record": "always"}, "one of once, new"),
        ([], {"record": "once"}, "needs one path"),
        ([log], {"record": "all", "upstream": url}, "not recorded over"),
        ([tmp_path], {"record": "new", "upstream": url}, "not recorded over"),
        ([log], {"record": "none", "upstream": url, "on_miss": "forward"}, "does not go with"),
    ]:
        with pytest.raises(UserError, match=message), replaying(*paths, **options):
            pass
    with pytest.raises(UserError, match="`replaying` or the fixture"):
        create_app(record="once")


USERS_TESTS = """
import os, httpx, pytest
from replay_service.testing import replaying

MODE = {"record": "once", "upstream": os.environ["UPSTREAM"]}

def ask(service, text, key=os.environ["OPENAI_API_KEY"]):
    body, headers = {"messages": [{"role": "user", "content": text}]}, {"authorization": f"Bearer {key}"}
    return httpx.post(f"{service.base_url}/chat/completions", json=body, headers=headers, trust_env=False)

@pytest.fixture
def own():
    with replaying("own.json", **MODE) as service:
        yield service

@pytest.mark.parametrize("text", ["../a", "..:a"])
class TestOne:
    def test_it(self, replay, text):
        ask(replay(**MODE), text).raise_for_status()

def test_it(replay):
    ask(replay(**MODE), "first").raise_for_status()
    ask(replay(**MODE), "second").raise_for_status()

@pytest.mark.parametrize("text", ["x", "y"])
def test_shared(replay, text):
    ask(replay("shared.json", **{**MODE, "record": "new"}), text).raise_for_status()

def test_fails(replay, own):
    assert ask(replay(**MODE), "a").is_error, ask(own, "a")

def test_skips(replay):
    pytest.skip(ask(replay(**MODE), "a").text)

def test_placeholder(replay):
    service = replay(**MODE)
    ask(service, "a", service.api_key)
"""


@pytest.mark.agents
def test_the_fixture_names_files_and_saves_only_for_passed_tests_under_xdist(tmp_path, upstream):
    (tmp_path / "test_theirs.py").write_text(USERS_TESTS)
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "UPSTREAM": upstream.url}

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "replay_service.pytest_plugin", "-p", "xdist.plugin"]
        return subprocess.run(
            [*command, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        ).stdout

    output = run("-n", "2")
    assert output.splitlines()[-1].startswith("2 failed, 5 passed, 1 skipped in"), output
    assert "`service.api_key` is a placeholder" in output
    names = sorted(path.name for path in (tmp_path / "recordings/test_theirs").iterdir())
    assert [name.startswith("TestOne.test_it-..-a-") for name in names[:2]] == [True, True]
    assert names[2:] == ["test_it-2.json", "test_it.json"]
    assert len(replies_in(tmp_path / "shared.json")) == 2 and not (tmp_path / "own.json").exists()
    calls = len(upstream.seen)
    assert run("-n", "2", "--replay-record", "none").splitlines()[-1].startswith("2 failed, 5 passed, 1 error in")
    assert len(upstream.seen) == calls
