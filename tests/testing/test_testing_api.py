import os
import subprocess
import sys

import httpx
import pytest
from support import chat_body, history, result, store, task, text_of, user

from replay_service import testing

RECORDED = task("a")
USERS_TESTS = """
import http.client, json

def ask(service, task):
    connection = http.client.HTTPConnection(service.url.removeprefix("http://"))
    body = {"messages": [{"role": "user", "content": f"# Task: {task}"}]}
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    return connection.getresponse().status

def test_hit(replay):
    assert ask(replay("a.jsonl"), "a") == 200

def test_swallowed_miss(replay):
    assert ask(replay("a.jsonl"), "b") == 404
"""


def ask(replay, messages):
    headers = {"authorization": f"Bearer {replay.environment['OPENAI_API_KEY']}"}
    return httpx.post(f"{replay.base_url}/chat/completions", json=chat_body(messages), headers=headers, trust_env=False)


def test_options_reach_the_service_and_it_ends_with_the_block(tmp_path):
    path = store(tmp_path / "a.jsonl", RECORDED, task("b"))
    with testing.replaying(path, api_key="k", exclude_task=["b"], on_miss="stop", fail_on_miss=False) as replay:
        assert text_of(ask(replay, history(RECORDED, 0))) == "a step 0"
        assert not text_of(ask(replay, [user("# Task: b")]))
        assert httpx.get(replay.url, trust_env=False).status_code == 401
        assert (replay.calls, replay.misses, replay.divergences) == (2, 1, 0)
    with pytest.raises(httpx.ConnectError):
        ask(replay, [user("# Task: a")])


def test_a_miss_or_a_divergence_fails_the_block(tmp_path):
    with (
        pytest.raises(AssertionError, match=r"(?s)misses: 1, divergences: 1.*unknown_task\) for 'b'.*gave exit 1"),
        testing.replaying(store(tmp_path / "a.jsonl", RECORDED), fail_on_divergence=True) as replay,
    ):
        ask(replay, [user("# Task: b")])
        ask(replay, [*history(RECORDED, 1)[:-1], result("call_a_0", "returncode: 1")])


def test_the_blocks_own_error_is_kept_and_explained():
    with pytest.raises(KeyError) as raised, testing.replaying() as replay:
        ask(replay, [user("# Task: b")]).json()["choices"]
    assert "miss (unknown_task)" in raised.value.__notes__[0]
    with pytest.raises(AssertionError, match="no longer running"):
        replay.check()


def test_the_fixture_fails_the_test_itself(tmp_path):
    store(tmp_path / "a.jsonl", RECORDED)
    (tmp_path / "test_theirs.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "replay_service.pytest_plugin"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60).stdout
    assert output.splitlines()[-1].startswith("1 failed, 1 passed in")
    assert "miss (unknown_task) for 'b' at turn 0" in output


def test_the_plugin_is_registered_and_loads_nothing_of_the_service(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("replay_service")
    code = "import sys, replay_service.pytest_plugin; print(*sorted(m for m in sys.modules if 'replay_' in m))"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert loaded.split() == ["replay_service", "replay_service.pytest_plugin"]
    assert testing.__all__ == ["Replay", "replaying"]
