"""Real Harbor and terminus-2. The job is recorded against a scripted model: four tasks, two attempts each."""

import json
from pathlib import Path

import pytest
from real_harbor import RECORDED_KEY, TERMINUS, HarborPlace, files_in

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
