"""Real Harbor and terminus-2. The job is recorded against a scripted model: four tasks, two attempts each."""

import json
from pathlib import Path

import pytest
from real_harbor import RECORDED_KEY, TERMINUS, HarborPlace, files_in
from scripted_tasks import write_harbor_tasks

pytestmark = pytest.mark.harbor


def summarised_tasks(job):
    return {path.parts[-3].partition("__")[0] for path in job.rglob("agent/*-answers.json")}


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    place = HarborPlace(tmp_path_factory.mktemp("harbor"))
    place.record(*TERMINUS, "-k", "2", "-n", "4")
    assert sum(reward for _, reward in place.rewards()) == 5
    assert summarised_tasks(place.job) == {"sum", "table"}
    return place


def test_a_job_replays_to_its_own_rewards(place):
    before = files_in(place.job)
    done, report = place.sweep("sound", "--concurrency-sweep=2,8")
    assert done.returncode == 0
    for level in report["levels"]:
        trials = [trial for trial in report["trials"] if trial["concurrency"] == level["concurrency"]]
        assert [(trial["instance"], trial["reward"]) for trial in trials] == place.rewards()
        assert (level["changed"], level["misses"], level["divergences"], level["stopped_short"]) == (0, 0, 0, 0)
        assert level["sandbox_p50_seconds"] > 0.4
    assert summarised_tasks(place.path / "sound") == {"sum", "table"}
    assert "not checked" in done.stdout
    assert files_in(place.job) == before
    address = json.loads((place.job / "config.json").read_bytes())["agents"][0]["base_url"]
    for path, data in files_in(place.path / "sound").items():
        assert address.encode() not in data, path
        assert RECORDED_KEY.encode() not in data, path


def test_a_deleted_file_is_named_as_the_cause(place):
    done, report = place.sweep(
        "broken", "--concurrency-sweep=4", "--task=north", "--task=sum", "--", "--ek", "remove=north"
    )
    assert done.returncode == 1
    changed = [trial for trial in report["trials"] if trial["changed"]]
    assert [(t["instance"], t["recorded_reward"], t["reward"], t["cause"]) for t in changed] == [
        ("north", 1, 0, "missing_file")
    ] * 2
    assert {trial["first_change"]["command"] for trial in changed} == {"ls"}
    assert {trial["cause_change"]["command"] for trial in changed} == {"cp north answer", "cat north"}
    assert all((place.path / "broken" / trial["directory"] / "result.json").exists() for trial in changed)
    assert "cp north answer" in done.stdout
    assert [task["stability"] for task in report["tasks"]] == ["always changed", "stable"]


def test_each_kind_of_breakage_gets_its_cause(place):
    faults = "broken=sum=hang+north=readonly+south=nostart+table=noreward"
    _, report = place.sweep("kinds", "--concurrency-sweep=8", "--", "--ek", faults)
    causes = {(trial["instance"], trial["cause"]) for trial in report["trials"] if trial["changed"]}
    assert causes == {("north", "disk"), ("south", "sandbox_start"), ("sum", "slow"), ("table", "verifier")}
    assert report["pace"] == "as recorded"
    assert all(times["p50_seconds"] > 0 for times in report["levels"][0]["phases"].values())


def test_a_sandbox_that_sometimes_fails_is_flaky_and_a_slow_command_is_found(place):
    faults = "--ek", "remove=north", "--ek", "only_every=3", "--ek", "slow=awk"
    _, report = place.sweep(
        "flaky", "--concurrency-sweep=4", "--task=north", "--task=sum", "--attempts=4", "--", *faults
    )
    assert [(task["instance"], task["stability"]) for task in report["tasks"]] == [
        ("north", "flaky"),
        ("sum", "stable"),
    ]
    comparison = place.compare(place.job, "flaky")
    assert comparison["slower"][0]["command"].startswith("awk")
    (difference,) = comparison["differences"]
    assert (difference["instance"], difference["cause"]) == ("north", "missing_file")
    assert Path(difference["directory"]).parts[0] == "flaky"


def test_the_player_gets_the_same_rewards_and_finds_a_deleted_file(place):
    done, report = place.sweep("played", "--play", "--concurrency-sweep=8")
    assert done.returncode == 0
    assert [(trial["instance"], trial["reward"]) for trial in report["trials"]] == place.rewards()
    assert (report["levels"][0]["misses"], report["levels"][0]["divergences"]) == (0, 0)
    _, report = place.sweep("lost", "--play", "--task=north", "--attempts=1", "--", "--ek", "remove=north")
    assert [(trial["reward"], trial["cause"]) for trial in report["trials"]] == [(0, "missing_file")]


def sweep_of_agents(path, agents, *arguments, **config):
    """A job with a trial for each agent, in a shell full of real keys. Gives all that the sandboxes were asked."""
    place = HarborPlace(path)
    write_harbor_tasks(path / "tasks")
    steps = [{"step_id": 1, "source": "user", "message": "Go."}, {"step_id": 2, "source": "agent", "message": "Done."}]
    for number, agent in enumerate(agents):
        (logs := place.job / f"sum__{number}/agent").mkdir(parents=True)
        log = {"schema_version": "ATIF-v1.6", "session_id": str(number), "agent": {"name": "x"}, "steps": steps}
        (logs / "trajectory.json").write_text(json.dumps(log))
        box = {
            "import_path": "listening:Listening",
            "env": {"GROQ_API_KEY": "${GROQ_API_KEY}", "NO_PROXY": "mirror.internal"},
        }
        trial = {"task": {"path": str(path / "tasks/sum")}, "agent": agent, "environment": box, **config}
        result = {"task_name": "sum", "verifier_result": {"rewards": {"reward": 1}}, "config": trial}
        (logs.parent / "result.json").write_text(json.dumps(result))
    names = "OPENROUTER_API_KEY", "GROQ_API_KEY", "OPENHANDS_LLM_API_KEY", "LLM_API_KEY", "CLAUDE_CODE_USE_BEDROCK"
    place.environment |= dict.fromkeys(names, "REAL") | {"TOOL_API_KEY": "named"}
    (path / ".env.local").write_text("CLAUDE_CODE_OAUTH_TOKEN=REAL\n")
    (path / "keys.env").write_text("OPENAI_API_KEY=REAL\nOPENAI_BASE_URL=http://REAL.invalid\nBOX=from-the-file\n")
    done = place.replay_service("sweep", place.job, "--harbor", "-o", "out", *arguments, "--", "--env-file=keys.env")
    asked = path / "asked.jsonl"
    return done, [json.loads(line) for line in asked.read_text().splitlines()] if asked.exists() else []


def test_no_agent_gets_a_real_key_and_none_passes_without_a_call(tmp_path):
    agents = [
        {"name": "openhands", "model_name": "openrouter/a/b"},
        {"name": "pi", "model_name": "anthropic/claude-x"},
        {"import_path": "listening:OwnAgent"},
    ]
    done, asked = sweep_of_agents(tmp_path, agents, "--pass-env=TOOL_API_KEY")
    assert "REAL" not in str(asked)
    assert any("/attempts/0/" in call["env"].get("LLM_BASE_URL", "") for call in asked)
    assert any("pi --" in call["command"] for call in asked)
    (own,) = [call["env"] for call in asked if call["command"] == "own"]
    (pi,) = [call["env"] for call in asked if "pi --" in call["command"] and "NO_PROXY" in call["env"]][-1:]
    assert pi["NO_PROXY"] == "mirror.internal,127.0.0.1"
    assert (own["TOOL_API_KEY"], own["BOX"], own["OPENAI_API_KEY"]) == ("named", "from-the-file", own["REPLAY_API_KEY"])
    assert (done.returncode, "no trial made a model call" in done.stdout) == (1, True)
    assert "No trial changed" not in done.stdout


def test_a_simulated_user_is_pointed_at_the_replay(tmp_path):
    user = {"name": "mini-swe-agent", "model_name": "openrouter/a/b", "bridge": {"kind": "acp"}}
    _, asked = sweep_of_agents(tmp_path, [{"name": "claude-code", "model_name": "anthropic/c"}], user_agent=user)
    (run,) = [call for call in asked if "--model=openrouter/a/b" in call["command"]]
    assert run["env"]["OPENROUTER_API_KEY"].startswith("sk-replay-")
    assert f"api_base={run['env']['OPENAI_BASE_URL']}" in run["command"]
    assert "/instances/sum/attempts/0" in run["command"]
    assert "REAL" not in str(asked)


def test_an_agent_that_takes_no_url_is_refused_before_any_sandbox_starts(tmp_path):
    agents = [{"name": "codex", "model_name": "openai/a"}, {"name": "cline-cli", "model_name": "openrouter:a/b"}]
    done, asked = sweep_of_agents(tmp_path, agents)
    assert (done.returncode, asked) == (1, [])
    assert "cannot point the agent cline-cli at the replay" in done.stdout
