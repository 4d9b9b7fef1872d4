"""What `sweep --harbor` takes from a recorded job, and how dealt results find their recordings."""

import json
from dataclasses import replace

import pytest
from support import catalog_of, task

from replay_service.agents.common.harness import PinnedTrial, Relaunch, TrialResult
from replay_service.agents.harbor import relaunch
from replay_service.errors import UserError
from replay_service.experiments.recordings import Recordings
from replay_service.experiments.sweep.pairing import paired
from replay_service.experiments.sweep_folder import Planned

AGENT = {
    "name": "terminus-2",
    "base_url": "https://PRIVATE/v1",
    "model_api_key_name": "PRIVATE_KEY",
    "kwargs": {"api_base": "https://PRIVATE", "llm_kwargs": {"api_key": "PRIVATE", "max_tokens": 9}},
    "env": {"ANTHROPIC_AUTH_TOKEN": "${PRIVATE}", "CLAUDE_CODE_USE_BEDROCK": "PRIVATE", "MAX_THINKING_TOKENS": "1"},
}
AGENT["env"] |= {"CODEX_FORCE_AUTH_JSON": "PRIVATE", "AWS_ACCESS_KEY_ID": "PRIVATE", "ODD": "sk-PRIVATE-0123456789"}
ENVIRONMENT = {"env": {"OPENAI_BASE_URL": "https://PRIVATE", "PIP_INDEX_URL": "mirror", "BOX_KEY": "${BOX_KEY}"}}
ENVIRONMENT["env"] |= {"GROQ_API_KEY": "${PRIVATE}", "RENAMED": "${PRIVATE_API_KEY}", "LLM_BASE_URL": "PRIVATE"}


@pytest.fixture
def log(tmp_path):
    (trial := tmp_path / "jobs/old/a__x").mkdir(parents=True)
    config = {"task": {"path": "tasks/a"}, "agent": AGENT, "environment": ENVIRONMENT, "timeout_multiplier": 2}
    (trial / "result.json").write_text(json.dumps({"task_name": "a", "config": config}))
    return trial / "agent/trajectory.json"


def test_the_job_keeps_its_settings_but_no_key_or_model_address(log, tmp_path):
    (tmp_path / "tasks/a").mkdir(parents=True)
    (tmp_path / "tasks/a/task.toml").touch()
    (warning,) = relaunch.check(asked := Relaunch(directory=tmp_path / "elsewhere"), [log])
    assert "api_key" in warning
    trial = PinnedTrial(name="a__y", recorded_log=log, variables={"OPENAI_BASE_URL": "ours"})
    relaunch.prepare(asked, [trial], 3, tmp_path, tmp_path / "results", {})
    config = json.loads((tmp_path / "config.json").read_text())
    assert "PRIVATE" not in str(config)
    assert (config["tasks"], config["timeout_multiplier"]) == ([{"path": str(tmp_path / "tasks/a")}], 2)
    kept = {"name": "terminus-2", "kwargs": {"llm_kwargs": {"max_tokens": 9}}, "env": {"MAX_THINKING_TOKENS": "1"}}
    assert config["agents"] == [kept]
    assert config["environment"] == {"env": {"PIP_INDEX_URL": "mirror", "BOX_KEY": "${BOX_KEY}"}}


def test_a_variable_that_the_user_names_comes_from_the_environment(log, tmp_path):
    asked = Relaunch(directory=tmp_path, passed=["AWS_ACCESS_KEY_ID", "PRIVATE_API_KEY"])
    trial = PinnedTrial(name="a__y", recorded_log=log, variables={"OPENAI_BASE_URL": "ours"})
    relaunch.prepare(asked, [trial], 1, tmp_path, tmp_path / "results", {})
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["agents"][0]["env"] == {"MAX_THINKING_TOKENS": "1", "AWS_ACCESS_KEY_ID": "${AWS_ACCESS_KEY_ID}"}
    assert config["environment"]["env"]["RENAMED"] == "${PRIVATE_API_KEY}"


@pytest.mark.parametrize(("arguments", "advice"), [([], "--path DIR"), (["-p", "t", "--jobs-dir=x"], "sets Harbor's")])
def test_what_cannot_be_run_is_refused(log, tmp_path, arguments, advice):
    with pytest.raises(UserError, match=advice):
        relaunch.check(Relaunch(directory=tmp_path, arguments=arguments), [log])


def test_replies_tie_a_result_to_its_recording_though_the_rewards_are_swapped(tmp_path):
    runs = task("a", tag="x", reward=0.0), task("a", tag="y", reward=1.0)
    trials = [Planned(number, "a", number, 3, True, run.reward) for number, run in enumerate(runs)]
    blank = TrialResult(id="", instance_id="a", folder=tmp_path, reward=None)
    results = [replace(blank, reward=0.0, run=runs[1]), replace(blank, reward=1.0, run=runs[0])]
    with catalog_of(runs) as library:
        assert [pairing.result.reward for pairing in paired(trials, results, [], Recordings(library))] == [1, 0]
