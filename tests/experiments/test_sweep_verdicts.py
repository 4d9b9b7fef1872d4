"""What a sweep takes from a harness's results, recorded and new."""

import json
import sys
import tempfile

from support import task
from sweeping import AGENT, Workplace

from replay_service.agents.verifiers.results import results_in

# Asks once for each task, and leaves the result that new.json has for it.
HARNESS = """
import json, os, pathlib, urllib.request
for task, result in json.load(open("new.json")).items():
    body = json.dumps({"messages": [{"role": "user", "content": f"Do {task}."}]}).encode()
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
    (folder := pathlib.Path(os.environ["REPLAY_JOB_DIR"], task)).mkdir()
    (folder / "result.json").write_text(json.dumps(result))
"""
KEY = "sk-proj-a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6"


def scored(name, checksum="1", **rewards):
    times = {"api_request_times_msec": [50]}
    known = {"task_name": name, "task_checksum": checksum, "agent_result": {"metadata": times}}
    return known | {"verifier_result": {"rewards": rewards}, "config": {"environment": {"type": "daytona"}}}


def test_named_rewards_edited_tasks_and_recorded_errors(tmp_path):
    then = [scored("second", reward=1, perf=1), scored("named", correct=1, perf=1), scored("edited", reward=1)]
    now = [
        scored("second", reward=1, perf=0),
        scored("named", correct=1, perf=1 + 1e-9),
        scored("edited", "2", reward=0),
    ]
    died = {"task_name": "died", "exception_info": {"exception_type": "RuntimeError", "exception_message": KEY}}
    for result in [*then, died]:
        (logs := tmp_path / "job" / result["task_name"] / "agent").mkdir(parents=True)
        (logs.parent / "result.json").write_text(json.dumps(result))
        steps = [{"source": "user", "message": f"Do {result['task_name']}."}, {"source": "agent", "message": "Done."}]
        steps = [step | {"step_id": number} for number, step in enumerate(steps, 1)]
        log = {"schema_version": "ATIF-v1.6", "session_id": str(logs), "agent": {"name": "x"}, "steps": steps}
        if result is not died:
            (logs / "trajectory.json").write_text(json.dumps(log))
    (tmp_path / "new.json").write_text(json.dumps({result["task_name"]: result for result in now}))
    place = Workplace(tmp_path)
    _, output = place.run("sweep", "job", "--job", "-o", "out", "--", sys.executable, "-I", "-S", "-c", HARNESS)
    report = place.report()
    assert [(t["instance"], t["status"], t["changed"], t["task_edited"]) for t in report["trials"]] == [
        ("edited", "failed", True, True),
        ("named", "passed", False, False),
        ("second", "passed", True, False),
    ]
    assert report["pace"] == "as recorded"
    assert report["levels"][0]["host"]["own_memory_bytes"] > 0
    for words in "perf: recorded 1, replayed 0", "recorded: edited.", "died: RuntimeError", "daytona, not on this host":
        assert words in output
    assert "errored in job are left out: died." in place.run("compare", "job", "out")[1]
    assert KEY not in (place.out / "sweep.json").read_text() + output


def test_a_simulated_user_of_verifiers_is_no_trial_and_an_error_keeps_its_text(tmp_path):
    def trace(name, task, **fields):
        reply = {"parent": 0, "sampled": True, "message": {"role": "assistant", "content": "x"}}
        nodes = [{"message": {"role": "user", "content": name}}, reply]
        return {"id": name, "task": {"data": task}, "agent": {"trainable": name != "user"}, "nodes": nodes, **fields}

    solved = trace("solver", {"id": "sum"}, rewards={"right": {"score": 1.0, "weight": 0.5}})
    broken = trace("other", {"id": "sort"}, errors=[{"type": "SandboxError", "message": "no slot is free"}])
    episodes = [{"task": {}, "traces": [trace("user", {"idx": 0}), solved]}, {"task": {}, "traces": [broken]}]
    (path := tmp_path / "traces.jsonl").write_text("".join(f"{json.dumps(episode)}\n" for episode in episodes))
    assert [(r.instance_id, r.reward, r.rewards, r.exception) for r in results_in(path)] == [
        ("sum", 0.5, {"right": 1.0}, None),
        ("sort", None, {}, "SandboxError: no slot is free"),
    ]


def test_a_sweep_outlives_the_cleaning_of_its_temporary_folder(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    command = ["sh", "-c", 'rm -r scratch && exec "$@"', "sh", *AGENT]
    assert Workplace(tmp_path, task("a")).sweep("--fail-on=failure", command=command)[0] == 0
