"""An agent under replay has no way to a real model, and one that does not call the replay gets no verdict."""

import json
import os
import shlex
import sys

import anthropic
import pytest
from support import store, task
from sweeping import AGENT, Workplace

from replay_service.agents.common.providers import leads_to_a_model
from replay_service.testing import replaying

PROVIDERS = """
    OPENROUTER_API_KEY OPENROUTER_BASE_URL ANTHROPIC_AUTH_TOKEN ANTHROPIC_CUSTOM_HEADERS ANTHROPIC_BEDROCK_BASE_URL
    CLAUDE_CODE_USE_BEDROCK CLAUDE_CODE_USE_VERTEX CLAUDE_CODE_USE_FOUNDRY CLAUDE_CODE_OAUTH_TOKEN CODEX_API_KEY
    CODEX_AUTH_JSON_PATH CODEX_FORCE_AUTH_JSON GEMINI_FORCE_OAUTH GOOGLE_GENAI_USE_VERTEXAI AZURE_OPENAI_ENDPOINT
    GOOGLE_APPLICATION_CREDENTIALS AWS_BEARER_TOKEN_BEDROCK AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AZURE_API_BASE
    LLM_API_KEY LLM_BASE_URL OPENHANDS_LLM_BASE_URL OLLAMA_HOST HOSTED_VLLM_API_BASE HF_TOKEN OPENAI_API_KEY_2
    OPENAI_API_TYPE COPILOT_GITHUB_TOKEN API_KEY NEVER_HEARD_OF_API_KEY groq_api_key
""".split()  # noqa: SIM905
OTHERS = """
    DATABASE_URL APP_BASE_URL GITHUB_TOKEN DAYTONA_API_KEY E2B_API_KEY MODAL_TOKEN_SECRET SSH_AUTH_SOCK DOCKER_HOST
    ANTHROPIC_MODEL CLAUDE_CODE_MAX_OUTPUT_TOKENS CLAUDE_CONFIG_DIR CODEX_HOME LLM_TOKEN_LIMIT AWS_REGION HF_HOME
    LITELLM_LOCAL_MODEL_COST_MAP LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS PIP_INDEX_URL
""".split()  # noqa: SIM905
SHELL = {
    **dict.fromkeys([*PROVIDERS, "OPENAI_API_KEY", "GEMINI_API_KEY", "ANTHROPIC_BASE_URL"], "REAL"),
    **dict.fromkeys(OTHERS, "kept"),
    "WORK": "sk-REAL0123456789abcdef",
    "REPLAY_UPSTREAM_API_KEY": "REAL-upstream",
    "COPY": "REAL-upstream",
    "REPLAY_UPSTREAM": "http://127.0.0.1:9/REAL",
    "REPLAY_UPSTREAM_PROXY": "http://127.0.0.1:9/REAL",
}


@pytest.fixture
def shell(monkeypatch):
    for name, value in SHELL.items():
        monkeypatch.setenv(name, value)


def real_in(environment):
    return {name for name, value in environment.items() if name in SHELL and "REAL" in value}


def test_which_variables_lead_to_a_model():
    assert [name for name in [*PROVIDERS, *OTHERS] if leads_to_a_model(name, "1")] == PROVIDERS


@pytest.mark.parametrize("job", [False, True])
def test_an_agent_inherits_only_what_the_user_names(tmp_path, shell, capsys, job):
    place = Workplace(tmp_path, task("a"))
    verifier = [sys.executable, "-c", "import json, os; json.dump(dict(os.environ), open('verifier.json', 'w'))"]
    mode = ["--job"] if job else ["--verify", shlex.join(verifier)]
    assert place.sweep(*mode, "--pass-env=HF_TOKEN,GEMINI_API_KEY", command=[*AGENT, *["--job"] * job])[0] == 0
    ((environment, *_),) = place.noted("given")
    assert real_in(environment) == {"HF_TOKEN", "GEMINI_API_KEY"}
    assert {environment[name] for name in OTHERS} == {"kept"}
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "--pass-env" in line]
    assert ("CLAUDE_CODE_USE_BEDROCK" in warning, "HF_TOKEN" in warning) == (True, False)
    if not job:
        own = real_in(json.loads((tmp_path / "verifier.json").read_text()))
        assert own == {name for name in real_in(SHELL) if not name.startswith("REPLAY_")}


def test_the_fixtures_variables_cover_those_of_the_shell(tmp_path, shell, monkeypatch):
    monkeypatch.delenv("COPY")
    with replaying(store(tmp_path / "a.jsonl", task("a")), api_key="ours") as replay:
        for name, value in replay.environment.items():
            monkeypatch.setenv(name, value)
        assert real_in(os.environ) == set()
        assert {os.environ[name] for name in OTHERS} == {"kept"}
        with anthropic.Anthropic(max_retries=0) as client:
            reply = client.messages.create(model="m", max_tokens=9, messages=[{"role": "user", "content": "# Task: a"}])
        assert reply.content[0].text == "a step 0"


def test_a_sweep_that_nobody_calls_stops_and_resumes_once_the_agent_is_mended(tmp_path, capsys):
    place = Workplace(tmp_path, *(task(name, reward=1.0) for name in "abcde"), plan=dict.fromkeys("abcde", "silent"))
    status, output = place.sweep("--verify=true")
    assert (status, len(place.noted("started"))) == (1, 3)
    assert "No trial changed" not in output
    assert "no trial made a model call. Check" in capsys.readouterr().err
    assert [trial["error"] for trial in place.report()["trials"]] == ["made no model call"] * 3

    place.plan(dict.fromkeys("abc", "silent"))  # three tasks that never start do not hold up the others
    assert place.resume()[0] == 0
    assert [trial["status"] for trial in place.report()["trials"]] == ["errored"] * 3 + ["passed"] * 2


def test_a_harness_reward_counts_only_with_a_model_call(tmp_path):
    tasks = (task(name, reward=1.0) for name in "abc")
    place = Workplace(tmp_path, *tasks, plan={"b": "offline", "c": "offline once"})
    place.sweep("--job", "--attempts=2", command=[*AGENT, "--job"])
    rows = [(t["instance"], t["status"], t["reward"], t["changed"]) for t in place.report()["trials"] if t["status"]]
    assert rows == [("a", "passed", 1, False)] * 2 + [(name, "errored", None, True) for name in "bbcc"]
