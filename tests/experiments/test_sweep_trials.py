import json
import os
import pty
import shlex
import sys
from contextlib import suppress

import pytest
from support import task, trajectory, turn, user
from sweeping import AGENT, Workplace, cli, counts, is_running

from replay_service.errors import UserError
from replay_service.experiments.prompts import prompt_of
from replay_service.experiments.sweep_folder import listening_host

ODD_ID = "../a b/é?#%41$(x)[red]\x1b"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    place = Workplace(
        tmp_path_factory.mktemp("swept"),
        task("twice", tag="-first", session="parent"),
        task("twice", tag="-second"),
        task("helper", session="child", parent_session="parent"),
        task("odd", instance_id=ODD_ID),
        task("fragile"),
        task("chatty"),
        task("lazy"),
        trajectory(turn("only replies"), key="bare"),
        plan={"fragile@3": "diverge", "chatty": "miss", "lazy@1": "quit", "lazy@3": "stray"},
    )
    place.status, place.output = place.sweep(
        "--concurrency-sweep=3,1",
        "--fail-on=drop",
        "--time-to-first-token=20",
        command=[*AGENT, "$HOME; *", "--", "-o"],
    )
    return place


def test_each_level_counts_its_own_trials(swept):
    assert counts(swept.report()) == [(1, 6, 7, 0, 0, 1, 0, 1, 18), (3, 5, 7, 0, 0, 1, 1, 0, 20)]
    assert [level["peak_concurrency"] for level in swept.report()["levels"]] == [1, 3]
    assert json.loads((swept.out / "results.json").read_text()) == swept.report()


def test_the_table_shows_the_drop_and_names_its_cause(swept):
    lines = swept.output.split("\n\n")[1].splitlines()
    assert "Pace: 20 ms to the first token" in swept.output
    assert lines[0].split()[:5] == ["CONCURRENCY", "ACCURACY", "PASS/TOTAL", "MISSES", "DIVERG"]
    assert [line.split()[:5] for line in lines[1:3]] == [
        ["1", "85.7%", "6/7", "1", "0"],
        ["3", "71.4%", "5/7", "1", "1"],
    ]
    assert "at concurrency 3, fragile, turn 2, with the result of turn 1: tool 'bash' gave exit 1" in swept.output
    assert "at concurrency 1, lazy: 1 of 3 turns" in swept.output
    assert "at concurrency 1, chatty: agent exit 0, misses: 1; see levels/1/0004-chatty/" in swept.output
    assert swept.status == 1


def test_a_trial_gets_its_own_recording_and_its_arguments_untouched(swept):
    answers = sorted(path.read_text() for path in swept.out.glob("levels/1/*/*/work/answer"))
    assert [answer for answer in answers if "twice" in answer] == ["twice-first done", "twice-second done"]
    assert "odd done" in answers
    assert not any("helper" in answer for answer in answers)
    for environment, arguments, files in swept.noted("given"):
        assert environment["OPENAI_BASE_URL"] == environment["OPENAI_API_BASE"]
        assert environment["OPENAI_BASE_URL"] == environment["ANTHROPIC_BASE_URL"] + "/v1"
        assert environment["REPLAY_TRIAL_DIR"].startswith(str(swept.out))
        assert (arguments, files) == (["$HOME; *", "--", "-o"], [])
    assert [ODD_ID, 1] in swept.noted("started")


def test_pacing_options_reach_the_service(swept):
    spans = [span for trial in swept.report()["trials"] for span in trial["timeline"] if span[0] == "model"]
    assert min(end - start for _, start, end in spans) > 0.015


def test_the_key_is_in_no_file(swept):
    key = swept.noted("given")[0][0]["OPENAI_API_KEY"].encode()
    assert len(key) > 30
    assert not [path for path in swept.out.rglob("*") if path.is_file() and key in path.read_bytes()]


def test_doubts_are_stated(swept):
    report = swept.report()
    assert (report["stray_calls"], report["stray_misses"]) == (1, 1)
    notes = " ".join(report["notes"])
    assert "no prompt for 1 of 7" in notes
    assert "At concurrency 1, trials that passed although they diverged or stopped short: 1." in notes
    assert {path.read_text() for path in swept.out.glob("levels/*/*-bare/*/prompt.txt")} == {"# Task: bare"}


@pytest.mark.parametrize("condition", ["miss", "divergence", "drop", "failure"])
def test_report_can_fail_a_ci_job(swept, condition):
    assert [cli("report", swept.out, *option)[0] for option in ([], ["--fail-on", condition])] == [0, 1]


def test_a_new_sweep_overwrites_nothing(swept):
    before = (swept.out / "sweep.json").read_bytes()
    with pytest.raises(UserError, match="holds a sweep already"):
        swept.sweep()
    assert (swept.out / "sweep.json").read_bytes() == before
    (taken := swept.path / "taken").mkdir()
    (taken / "mine").touch()
    with pytest.raises(UserError, match="not empty"):
        swept.sweep("-o", taken)
    assert [path.name for path in taken.iterdir()] == ["mine"]


def test_the_verifier_decides_and_attempts_cycle(tmp_path):
    tasks = task("x"), task("a", tag="0"), task("a", tag="1"), task("b"), task("c")
    place = Workplace(tmp_path, *tasks, plan={"a": "miss", "b": "silent"})
    # The agent leaves a process behind, which the verifier must still find.
    agent = ["sh", "-c", f'sleep 60 & echo $! > "$REPLAY_TRIAL_DIR/pid"; {shlex.join(AGENT)}']
    verify = """sh -c 'cd "$REPLAY_TRIAL_DIR" && kill -0 $(cat pid) && grep -q "a0 done" answer'"""
    selection = "--exclude-task=x", "--n-tasks=2", "--attempts=3", "--reachable-host=localhost"
    status, output = place.sweep("--concurrency-sweep=8", *selection, "--verify", verify, command=agent)
    assert [(trial["instance"], trial["attempt"], trial["status"]) for trial in place.report()["trials"]] == [
        ("a", 0, "passed"),
        ("a", 1, "failed"),
        ("a", 0, "passed"),
        *[("b", 0, "errored")] * 3,
    ]
    assert status == 0
    assert "only 6 trials, so a concurrency of 8 was never reached" in output
    assert "made no model call (does the agent use the base URL and the key?): 3" in output
    assert place.noted("given")[0][0]["OPENAI_BASE_URL"].startswith("http://localhost:")
    assert [is_running(int(path.read_text())) for path in place.out.rglob("pid")] == [False] * 6


def test_a_terminal_gets_a_live_view_in_which_ids_stay_text(tmp_path):
    place = Workplace(tmp_path, task("a", instance_id="[red]a\x1b]0;x\x07"))
    screen, terminal = pty.openpty()
    shown = b""
    with place.sweeping(command=["false"], stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with suppress(OSError):
            while data := os.read(screen, 4096):
                shown += data
        os.close(screen)
        assert process.wait(20) == 1
    assert "━" in shown.decode()
    assert rb"[red]a\x1b]0;x\x07: errored, made no model call, exit 1" in shown
    assert b"\x07" not in shown


def test_an_option_that_the_service_refuses_leaves_the_folder_free(tmp_path):
    place = Workplace(tmp_path, task("a"))
    with pytest.raises(UserError, match="cannot listen"):
        place.sweep("--host=" + "x" * 300)
    assert [path.name for path in place.out.iterdir() if not path.name.startswith(".")] == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--concurrency-sweep=1,0"], "whole numbers"),
        (["--concurrency-sweep=2,2"], "whole numbers"),
        (["--concurrency-sweep=1,,x"], "whole numbers"),
        (["--fail-on=mis"], "--fail-on takes"),
        (["--verify=true && false"], "no shell"),
        (["--verify='"], "cannot be split"),
        (["--verify="], "empty"),
        (["--job", "--verify=true"], "does not go with"),
        (["--timeout=inf"], "finite"),
        (["--reachable-host=http://localhost:1"], "no scheme or port"),
        (["--pass-env=A=b"], "names of variables"),
        (["--redact=("], "no regular expression"),
        (["--task=other"], "leave none"),
        (["."], "would be taken for recordings"),
        (["--resume=out"], "takes no other option"),
    ],
)
def test_bad_options_name_their_cause_and_write_nothing(tmp_path, options, cause):
    place = Workplace(tmp_path, task("a"))
    with pytest.raises(UserError, match=cause):
        place.sweep(*options)
    assert not place.out.exists()


def test_the_command_must_follow_two_dashes(tmp_path):
    with pytest.raises(UserError, match="`-- COMMAND` is missing"):
        Workplace(tmp_path, task("a")).run("sweep", "recordings.jsonl", "-o", "out", sys.executable)


@pytest.mark.parametrize(
    ("reachable", "listening"),
    [(None, "127.0.0.1"), ("localhost", "127.0.0.1"), ("::1", "::1"), ("host.docker.internal", "0.0.0.0")],
)
def test_the_service_stays_on_loopback_unless_trials_are_elsewhere(reachable, listening):
    assert listening_host(reachable) == listening


TASK = 'Fix it.\n\n    indented  "code"\n""\nThanks.'


@pytest.mark.parametrize(
    "messages",
    [
        [TASK],
        [f'"{TASK}"'],
        [
            "# AGENTS.md instructions for /a\n<INSTRUCTIONS>x</INSTRUCTIONS>",
            "<environment_context>y</environment_context>",
            TASK,
        ],
        [f"<system-reminder>\ngit status\n</system-reminder>\n{TASK}\nCurrent working directory: /a"],
        [f"Please solve this issue: {TASK}\n\nYou can execute bash commands and edit files to do so."],
        [f"You are an AI assistant.\n\nTask Description:\n{TASK}\n\nCurrent terminal state:\nroot@a"],
    ],
)
def test_the_prompt_is_the_task_as_the_user_gave_it(messages):
    assert prompt_of(trajectory(*map(user, messages), turn("done"))) == TASK


def test_with_several_workers_every_call_still_reaches_its_trial(tmp_path):
    place = Workplace(tmp_path, *(task(f"t{number}") for number in range(6)))
    place.sweep("--concurrency-sweep=6", "--workers=3", "--cache-bytes=0", "--stall-time=1")
    assert counts(place.report()) == [(6, 6, 6, 0, 0, 0, 0, 0, 18)]
    assert len(list(place.out.glob("journal/*.jsonl"))) == 3
