"""Slower checks with real harnesses, which `.ci/harbor all` runs. Each job is recorded against a scripted model."""

import json
import sys

import pytest
from real_agents import TOOLS
from real_harbor import TERMINUS, HarborPlace
from scripted_tasks import scripted_model

pytestmark = pytest.mark.harbor

# verifiers has uv make an environment for its harness, which would need the network. Its own has all that it needs.
_OFFLINE_UV = """#!/bin/sh
case "$*" in
  *--help*) echo --script ;;
  python*) echo {python} ;;
esac
"""
_EVALUATE = """vf-eval small-tasks -m replay --no-push --no-rich --env.agent.runtime.type subprocess \
--client.base-url "$OPENAI_BASE_URL" --client.api-key-var OPENAI_API_KEY \
-r "$REPLAY_ATTEMPTS" -c "$REPLAY_CONCURRENCY" -o "$REPLAY_JOB_DIR"
"""


def test_mini_swe_agent_replays_and_a_deleted_file_is_named(tmp_path):
    place = HarborPlace(tmp_path)
    agent = ["-a", "sandbox:InstalledMini", "--ek", f"mounts_from_host={TOOLS / 'mini'}:{sys.base_prefix}"]
    place.record(*agent, "--ae", "LITELLM_LOCAL_MODEL_COST_MAP=True", "-k", "2", "-n", "2")
    done, report = place.sweep("sound", "--concurrency-sweep=2,4")
    assert done.returncode == 0
    assert [(trial["instance"], trial["reward"]) for trial in report["trials"]] == place.rewards() * 2
    assert sum(reward for _, reward in place.rewards()) == 5

    done, report = place.sweep("broken", "--task=south", "--concurrency-sweep=2", "--", "--ek", "remove=south")
    (changed,) = [trial for trial in report["trials"] if trial["changed"]]
    assert (done.returncode, changed["cause"], changed["cause_change"]["command"]) == (
        1,
        "missing_file",
        "cp south answer",
    )
    assert changed["first_divergence"]["observed_status"] == "exit 1"


def test_a_trial_that_timed_out_stops_and_is_verified(tmp_path):
    place = HarborPlace(tmp_path)
    place.record(*TERMINUS, "-i", "north", "--agent-timeout-multiplier=0.2", stalls_from=5)
    (result,) = place.job.glob("*/result.json")
    assert json.loads(result.read_bytes())["exception_info"]["exception_type"] == "AgentTimeoutError"
    done, report = place.sweep("out")
    (trial,) = report["trials"]
    assert (done.returncode, trial["reward"], trial["turns"], trial["misses"]) == (0, 1, 2, 0)
    assert not json.loads((tmp_path / "out" / trial["directory"] / "result.json").read_bytes())["exception_info"]


def test_verifiers_gets_its_recorded_rewards(tmp_path):
    place = HarborPlace(tmp_path, "verifiers")
    uv = tmp_path / "home/.local/bin/uv"
    uv.parent.mkdir(parents=True)
    uv.write_text(_OFFLINE_UV.format(python=TOOLS / "verifiers/bin/python"))
    uv.chmod(0o755)
    with scripted_model() as url:
        level = {"REPLAY_ATTEMPTS": "2", "REPLAY_CONCURRENCY": "2", "REPLAY_JOB_DIR": "recorded"}
        assert place.run("sh", "-c", _EVALUATE, OPENAI_BASE_URL=url, OPENAI_API_KEY="dummy", **level).returncode == 0
    options = "--job", "--concurrency-sweep=1,4", "--fail-on=changed,miss", "-o", "out"
    assert place.replay_service("sweep", "recorded", *options, "--", "sh", "-c", _EVALUATE).returncode == 0
    report = json.loads((tmp_path / "out/results.json").read_bytes())
    assert [(level["mean_reward"], level["recorded_mean_reward"]) for level in report["levels"]] == [(0.5, 0.5)] * 2
    assert {trial["instance"] for trial in report["trials"]} == {"sum", "table"}
    assert all(trial["calls"] == trial["recorded_turns"] for trial in report["trials"])
