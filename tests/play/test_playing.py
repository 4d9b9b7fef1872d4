"""The player against the real server."""

import json
import re
import subprocess
import sys

import pytest
from bubblewrap import files_of, needs_bubblewrap, play, sandbox_of
from msgspec.structs import replace
from support import SHARED, catalog_of, needs_captures, result, serving, store, trajectory, turn, user

from replay_service.agents import ANY_AGENT, profile_named
from replay_service.catalog.load import LoadReport, load
from replay_service.errors import UserError
from replay_service.matching.playing import playability
from replay_service.trajectory import Attachment, Message, ToolCall, Turn

pytestmark = needs_bubblewrap


def call(name, output, failed=False, **arguments):
    call_id = f"{name}{len(json.dumps(arguments))}"
    return Turn((ToolCall(call_id, name, json.dumps(arguments)),)), result(call_id, output, is_error=failed)


def run_of(name, *calls, agent="claude-code", **fields):
    steps = (step for each in calls for step in each)
    return trajectory(user(f"Do {name}."), *steps, turn("Done."), instance_id=name, agent=agent, **fields)


def script(code, output):
    printed = f"Script completed\nWall time 0.1 seconds\nOutput:\n{output}"
    return Turn((ToolCall("s", "exec", code, freeform=True),)), result("s", printed)


PRINTED = '{"chunk_id":"00aaff","wall_time_seconds":0.1,"exit_code":0,"output":"one\\n"}'
RUNS = [
    run_of("read", call("Read", "1\tone\n2\t", file_path="/repo/f"), call("Bash", "one", command="cat f")),
    run_of(
        "parent",
        call("Bash", "", command="echo 1 >>f"),
        call("Agent", "Done.", prompt="Do child."),
        call("Task", "Done.", prompt="Its log is lost."),
        call("Bash", "The user doesn't want to proceed", True, command="rm f"),
        call("NotebookEdit", "Edited.", notebook_path="n"),
        call("Bash", "", command="echo 3 >>f"),
        session="p",
    ),
    run_of("child", call("Bash", "", command="echo 2 >>f"), session="c", parent_session="p"),
    run_of(
        "fresh",
        call("Bash", "/tmp/tmpAb12Cd34Ef", command="mktemp -d /tmp/tmpXXXXXXXX"),
        call("Bash", "", command="cd /tmp/tmpAb12Cd34Ef"),
    ),
    run_of(
        "text",
        (turn("```bash\ncat f\n```"), user("<returncode>0</returncode>\n<output>\none\n</output>")),
        agent="mini-swe-agent",
    ),
    run_of(
        "leaving",
        call("Bash", "Shell cwd was reset to /repo", command="cd /usr"),
        call("Read", "1\tlong", file_path="/home/a/.claude/projects/p/tool-results/1.txt"),
        call("Bash", "/repo rc", command="echo $PWD $RC"),
    ),
    run_of("script", script("text(await tools.exec_command({cmd: 'cat f'}))", PRINTED), agent="codex"),
]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return store(tmp_path_factory.mktemp("log") / "runs.jsonl", *RUNS)


@pytest.fixture(scope="module")
def service(log):
    with serving(log, api_key="the-key", fresh=("tmp",)) as service:
        yield service


def played(service, name, folder, place="/repo"):
    """The divergences and the drift that a play adds."""

    def counts():
        return [service.metric(f"replay_{kind}_total") for kind in ("divergences", "drift")]

    before, at_home = counts(), ("--setenv", "HOME", place)
    play(f"{service.url}/instances/{name}/v1", sandbox_of(folder, place, "bash", *at_home), "the-key")
    return [now > then for then, now in zip(before, counts(), strict=True)]


@pytest.mark.parametrize("name", ["read", "text", "script"])
def test_a_changed_status_diverges_and_a_changed_output_drifts(service, tmp_path, name):
    assert played(service, name, tmp_path) == [True, True]
    for text, drifts in ("one\n", False), ("one\ntwo\n", True), ("", True):
        (tmp_path / "f").write_text(text)
        assert played(service, name, tmp_path) == [False, drifts]


def test_a_fresh_folder_is_followed(service, tmp_path):
    assert played(service, "fresh", tmp_path) == [False, False]


def test_claude_codes_shell_reads_bashrc_and_stays_in_the_project(service, tmp_path):
    (tmp_path / ".bashrc").write_text("export RC=rc")
    assert played(service, "leaving", tmp_path) == [False, False]


def test_a_command_in_an_unknown_form_is_counted_and_a_quoted_one_is_not_run():
    unknown = trajectory(user("Go."), turn("<run>ls</run>"), user("<returncode>0</returncode>"), turn("Done."))
    assert playability(unknown, ANY_AGENT) == (0, ["the reply's text"])
    quoting = turn("Write <function=bash><parameter=command>rm f</parameter></function>")
    assert playability(trajectory(user("How?"), quoting), ANY_AGENT) == (0, [])
    assert playability(trajectory(user("How?"), quoting, user("Thanks."), turn("Yes.")), profile_named("pi")) == (0, [])


def test_a_sub_agent_is_found_by_a_message_that_is_kept_as_it_came(tmp_path):
    sealed = Message("user", "", attachments=(Attachment("agent_message", json.dumps({"sealed": "Do\nit."})),))
    steps = call("spawn_agent", "{}", message="Do\nit."), call("exec_command", "", cmd="echo 2 >>f")
    helping = trajectory(sealed, *call("exec_command", "", cmd="echo 1 >>f"), turn("Done."), agent="codex")
    runs = run_of("a", *steps, agent="codex", session="p"), replace(helping, session="c", parent_session="p")
    with serving(store(tmp_path / "runs.jsonl", *runs)) as service:
        assert played(service, "a", tmp_path) == [False, False]
    assert (tmp_path / "f").read_text() == "1\n2\n"


def test_the_player_needs_the_key_and_a_task(service, tmp_path):
    for name, key, error in ("read", "wrong", "401"), ("absent", "the-key", "no recorded attempt"):
        with pytest.raises(UserError, match=error):
            play(f"{service.url}/instances/{name}/v1", sandbox_of(tmp_path), key)


def test_a_sweep_plays_a_sub_agent_in_its_place_and_names_what_it_cannot_play(log, tmp_path):
    (repo := tmp_path / "repo").mkdir()
    ours = [sys.executable, "-m", "replay_service"]
    player = [
        *ours,
        "play",
        "--sandbox",
        sandbox_of(repo),
        "--check",
        'env | grep API_KEY; test -z "$OPENAI_API_KEY" && exit 7',
    ]
    done = subprocess.run(
        [*ours, "sweep", log, "--task=parent", "-o", tmp_path / "out", "--", *player], capture_output=True, text=True
    )
    assert files_of(repo) == {"f": b"1\n2\n3\n"}
    assert "exit 7" in done.stdout
    assert "could not be played: Task (1), NotebookEdit (1)" in done.stdout + done.stderr
    assert playability(RUNS[1], catalog_of(RUNS[1:2]).recordings()[0].profile) == (5, ["NotebookEdit"])


@needs_captures
@pytest.mark.parametrize(
    "case",
    [
        *(f"{agent}/{case}" for agent in ("claude-code", "codex", "pi") for case in ("plain", "failing-tools")),
        *("mini-swe-agent/plain", "mini-swe-agent/text-mode", "mini-swe-agent/format-error"),
        *("claude-code/sub-agent", "codex/compaction"),
    ],
)
def test_a_real_agents_log_fixes_the_repository(tmp_path, case):
    log = SHARED / "captures" / case / "log"
    place = re.search(r"/srv/\w+/repo|$", str(list(load([log], LoadReport()))))[0] or "/repo"
    (tmp_path / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    test = "from calc import add\nif add(1, 2) != 3: print('FAIL', add(1, 2)); raise SystemExit(3)\nprint('OK')"
    (tmp_path / "test_calc.py").write_text(test)
    with serving(log) as service:
        assert played(service, "demo__calc-1", tmp_path, place) == [False, False]
        assert "a + b" in (tmp_path / "calc.py").read_text()
        (tmp_path / "calc.py").unlink()
        assert played(service, "demo__calc-1", tmp_path, place)[0]
