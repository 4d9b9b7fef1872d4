"""Trials against their recordings: what changed and why, and `compare`. The sweeps' folders are written directly."""

import json

import pytest
from support import store, task
from sweeping import cli
from toy_agent import HOSTILE

from replay_service.experiments.statistics import wilson_interval
from replay_service.experiments.sweep_folder import Planned, Sweep, SweepFolder, Trial
from replay_service.files.journal import JournalCall, JournalResult
from replay_service.settings import Settings

SAME = JournalResult("bash", "exit 0", "exit 0", command="ls")


def printed(text, recorded="fine", status=None, command="make"):
    then = status and "exit 0"
    return JournalResult("bash", then, status, bool(status), command, recorded, text, output_changed=True)


def trial(*results, reward=0.0, wait=0.1, last_call=None, **fields):
    """One result for each turn after the first."""
    known = {"run": "s-1", "instance": "t", "attempt": 0, "api": "chat", "completed": True, "outcome": "hit"}
    calls = [
        JournalCall(**known, turn=turn, started=turn * wait, ended=turn * wait, results=[result] if result else [])
        for turn, result in enumerate([None, *results])
    ]
    for name, value in (last_call or {}).items():
        setattr(calls[-1], name, value)
    status = "errored" if reward is None else "passed" if reward >= 1 else "failed"
    return {"status": status, "reward": reward, "calls": calls, **fields}


def swept(path, levels, names=None, recorded_reward=1.0):
    """`levels` has the trials of each concurrency. Each is of a task of its own, unless `names` says otherwise."""
    folder, first = SweepFolder(path), next(iter(levels.values()))
    names = names or [f"t{number}" for number in range(len(first))]
    planned = [Planned(n, names[n], 0, len(t["calls"]), True, recorded_reward) for n, t in enumerate(first)]
    folder.journal.mkdir(parents=True)
    sweep = Sweep(id="s", settings=Settings(), levels=list(levels), command=[], directory="", job=True, trials=planned)
    sweep.save(folder.settings_file)
    for concurrency, trials in levels.items():
        for plan, fields in zip(planned, trials, strict=True):
            place = {"concurrency": concurrency, "number": plan.number, "instance": plan.instance, "attempt": 0}
            folder.save_trial(plan, Trial(**place, run="s-1", directory=f"work/{plan.number}", **fields))
    return path


def report(path):
    return json.loads(cli("report", path, "--json")[1])


def screen(text, finished=True, command="make", then=""):
    """As an agent that reads a terminal gets it, with no status."""
    start, prompt = f"New Terminal Output:\n\nroot@box:/app# {command}\n", "root@box:/app# \n\n"
    outputs = f"{start}{then}\n{prompt}", f"{start}{text}\n{prompt * finished}"
    return JournalResult(None, None, None, False, command, *outputs, True)


LOCALE = "warning: setlocale: cannot change locale: No such file or directory"
NO_FILE = {"verifier_output": "cat: out: No such file or directory", "recorded_verifier_output": "done"}
CAUSES = [
    ("missing_file", trial(printed("b"), printed("FileNotFoundError: 'a'"))),
    ("disk", trial(printed("cp: No space left on device"), printed("cat: x: No such file or directory"))),
    ("disk", trial(printed(LOCALE), printed("head: write error: No space left on device"))),
    ("killed", trial(printed("", status="exit 137"))),
    ("killed", trial(SAME, exit_code=137)),
    ("network", trial(printed("curl: (28) Failed to connect: Connection timed out"))),
    ("timeout", trial(printed("Command timed out after 30 s"))),
    ("timeout", trial(SAME, timed_out=True, exception="AgentTimeoutError", **NO_FILE)),
    ("sandbox_start", trial(reward=None, error="EnvironmentStartTimeoutError", failed_phase="start")),
    ("missing_command", trial(printed("sh: 1: gcc: not found"))),
    ("permission", trial(screen("save: out: Permission denied"), **NO_FILE)),
    ("limit", trial(printed("OSError: [Errno 24] Too many open files: 'a'", status="exit 1"))),
    ("command_failed", trial(printed("no", status="exit 2"), printed("cat: x: No such file", status="exit 1"))),
    ("command_failed", trial(screen("pack: unrecognized option '--level'"), **NO_FILE)),
    ("slow", trial(screen("", finished=False), **NO_FILE)),
    ("killed", trial(screen("", finished=False), screen("MemoryError"))),
    ("changed_output", trial(printed("4 passed"), **NO_FILE)),
    ("changed_output", trial(printed("pid 7: No such file\nb", recorded="pid 5: No such file\na"))),
    ("missing_file", trial(screen("cat: killed.txt: No such file or directory"))),
    ("command_failed", trial(screen("ImportError: cannot import name 'ConnectionError'"))),
    ("command_failed", trial(screen("  with raises(TimeoutError):\nFAILED test_oom_killed - assert 1 == 2"))),
    ("limit", trial(printed('{\n  "output": "sh: can\\u0027t fork\\n"\n}', status="exit 2"))),
    ("permission", trial(screen("mirror: Connection refused\nfetched", then="fetched"), screen("Permission denied"))),
    ("unknown", trial(screen("mirror: Connection refused\nfetched", then="fetched"), screen("x: No such file"))),
    ("unknown", trial(screen("", finished=False), screen("built"))),
    ("slow", trial(screen("", finished=False), screen("^C"))),
    ("unknown", trial(printed("kernel 6.1, 900M free", recorded="kernel 5.15.2, 1.2G free"))),
    ("miss", trial(SAME, timed_out=True, last_call={"outcome": "miss", "reason": "exhausted"})),
    ("live_model", trial(SAME, last_call={"outcome": "forwarded", "action": "forward"})),
    ("verifier", trial(SAME, reward=None, error="VerifierTimeoutError", failed_phase="verify")),
    ("verifier", trial(SAME, verifier_output="Could not resolve host", recorded_verifier_output="1 passed")),
    ("unknown", trial(SAME, **NO_FILE)),
    ("unknown", trial(printed(f"{LOCALE}\nfine"), printed("done in 3.1s", recorded="done in 0.4s"))),
    ("unknown", trial(SAME, reward=None, error="the harness exited with 0 and left no result")),
]


def test_each_changed_trial_gets_the_cause_that_its_evidence_shows(tmp_path):
    found = report(swept(tmp_path, {1: [fields for _, fields in CAUSES]}))
    assert [row["cause"] for row in found["trials"]] == [cause for cause, _ in CAUSES]
    later, twice = found["trials"][:2]
    assert (later["first_change"]["observed"], later["cause_change"]["turn"]) == ("b", 2)
    assert later["evidence"] == "FileNotFoundError: 'a'"
    assert [step["error_line"][:4] for step in twice["failed_steps"]] == ["cp: ", "cat:"]


def test_an_error_that_the_recording_has_too_is_no_evidence(tmp_path):
    failed = printed("cache: Permission denied\nbad magic", recorded="cache: Permission denied", status="exit 1")
    (row,) = report(swept(tmp_path, {1: [trial(failed)]}))["trials"]
    assert (row["cause"], row["evidence"]) == ("command_failed", "bad magic")


def test_what_also_changed_in_a_passing_trial_is_no_cause(tmp_path):
    noise, host = printed("telemetry: Connection refused", command="setup"), printed("arm", command="arch")
    found = report(
        swept(tmp_path, {1: [trial(noise, host, reward=1.0), trial(noise, host), trial(noise, printed("b"))]})
    )
    assert [row["cause"] for row in found["trials"]] == [None, "unknown", "changed_output"]
    assert found["trials"][2]["cause_change"]["command"] == "make"


def test_a_trial_with_no_recorded_reward_has_not_failed_as_recorded(tmp_path):
    cli("report", swept(tmp_path / "a", {1: [trial(SAME)]}, recorded_reward=None), "--html", tmp_path / "page.html")
    assert "Failed as recorded" not in (page := (tmp_path / "page.html").read_text())
    assert "Failed, with no recorded verdict" in page


def test_compare_explains_b_against_a(tmp_path):
    shared = printed("curl: Could not resolve host", status="exit 6")
    a = swept(tmp_path / "a", {1: [trial(shared, SAME, reward=1.0)]})
    b = swept(tmp_path / "b", {1: [trial(shared, printed("Permission denied", status="exit 1"))]})
    assert report(b)["trials"][0]["cause"] == "network"
    for first, second, side in (a, b, "b"), (b, a, "a"):
        status, output = cli("compare", first, second, "--json", "--fail-on=changed")
        (found,) = json.loads(output)["differences"]
        assert (status, found["cause"], found["side"], len(found["failed_steps"])) == (1, "permission", side, 1)
    sweep = SweepFolder(b).sweep()
    sweep.job, sweep.verify = False, ["./check"]
    sweep.save(b / "sweep.json")
    assert "judged differently. The judge of A: a harness's rewards. Of B: `./check`." in cli("compare", a, b)[1]


def test_the_report_leads_with_changes_and_fails_on_them(tmp_path):
    good, bad = trial(SAME, reward=1.0), trial(printed(f"Killed {HOSTILE}"))
    swept(tmp_path / "out", {1: [good, good, bad], 2: [good, bad, bad]})
    status, output = cli("report", tmp_path / "out", "--fail-on=changed")
    assert (status, output.split("\n")[1]) == (
        1,
        "3 of 6 trials changed from their recording. Causes: a kill or no memory (3).",
    )
    assert "\x1b" not in output
    found = report(tmp_path / "out")
    assert [level["changed"] for level in found["levels"]] == [1, 2]
    assert [row["stability"] for row in found["tasks"]] == ["stable", "flaky", "always changed"]
    cli("report", tmp_path / "out", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "work/2" in page
    assert "<script>" not in page


def test_changed_passes_only_where_it_was_checked(tmp_path):
    assert cli("report", swept(tmp_path / "a", {1: [trial(SAME)]}, recorded_reward=0.0), "--fail-on=changed")[0] == 0
    unscored = swept(tmp_path / "b", {1: [trial(SAME)]}, recorded_reward=None)
    assert (cli("report", unscored, "--fail-on=changed")[0], report(unscored)["levels"][0]["changed"]) == (1, None)


def test_without_statuses_the_first_changed_output_is_shown(tmp_path):
    _, output = cli("report", swept(tmp_path, {1: [trial(printed("noise", recorded=""), reward=1.0)]}))
    assert "not checked" in output
    assert "recorded: (no text)\n    observed: noise" in output


@pytest.mark.parametrize(("failed", "is_claimed"), [(4, False), (5, True)])
def test_a_drop_is_claimed_only_beyond_chance(tmp_path, failed, is_claimed):
    good = [trial(reward=1.0)]
    _, output = cli("report", swept(tmp_path, {1: good * 8, 8: good * (8 - failed) + [trial()] * failed}))
    assert ("Accuracy drops" in output) == is_claimed


def test_wilson_intervals():
    assert [wilson_interval(*counts) for counts in ((0, 10), (5, 10), (0, 0))] == [(0, 0.2775), (0.2366, 0.7634), None]


def test_compare_finds_verdicts_and_times_that_differ(tmp_path):
    fast, slow = (trial(SAME, reward=1.0, wait=wait) for wait in (0.1, 2))
    a = swept(tmp_path / "a", {1: [fast, fast, slow, fast], 9: [trial(SAME)] * 4})
    b = swept(tmp_path / "b", {1: [trial(printed("Out of memory", command="ls")), slow, fast]})
    found = json.loads(cli("compare", a, b, "--json")[1])
    assert [(d["instance"], d["cause"], d["side"]) for d in found["differences"]] == [("t0", "killed", "b")]
    assert found["slower"] == [{"command": "ls", "instance": "t1", "places": 1, "a_seconds": 0.1, "b_seconds": 2}]
    assert [(timed["instance"], len(found["notes"])) for timed in found["faster"]] == [("t2", 2)]
    assert "Out of memory" in cli("compare", a, b)[1]
    cli("compare", a, b, "--html", tmp_path / "page.html")
    assert "Out of memory" in (tmp_path / "page.html").read_text()


def test_compare_takes_recordings(tmp_path):
    recordings = store(tmp_path / "r.jsonl", task("t0", reward=1.0), task("t1", reward=0.0))
    found = json.loads(cli("compare", swept(tmp_path / "a", {1: [trial(SAME)] * 2}), recordings, "--json")[1])
    assert [(d["instance"], d["cause"], d["side"]) for d in found["differences"]] == [("t0", "unknown", "a")]
