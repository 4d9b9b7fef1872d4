"""A real agent follows a script that uses each kind of action that it has. Its log must play to the same files."""

import json
import shutil
import sys

import pytest
import real_agents
from bubblewrap import files_of, play, sandbox_of
from real_agents import ROOT, run_agent
from support import serving, store

from replay_service.trajectory import Text, ToolCall, Trajectory, Turn

sys.path.append(str(ROOT / "tests/agents"))
from test_real_log_writers import gemini, openhands, qwen

pytestmark = pytest.mark.more_agents


def commands(tool, key="command"):
    lines = (
        "cat a.txt",
        "cat absent",
        "grep absent a.txt",
        "cd sub && export KEPT=1",
        'touch "where$KEPT"',
        "exit_3() { return 3; }; exit_3",
    )
    return [(tool, {key: line}) for line in lines]


def file_tools(repo, read, write, edit, path="file_path", **more):
    def change(name, old, new):
        return edit, {path: f"{repo}/{name}", "old_string": old, "new_string": new, **more}

    return [
        *((read, {path: f"{repo}/{name}"}) for name in ("a.txt", "absent")),
        (write, {path: f"{repo}/new/b.txt", "content": "it's $HOME\n"}),
        *(change("a.txt", old, "1") for old in ("two", "one")),
        change("absent", "x", "y"),
    ]


def claude(url, task, home):
    launch = real_agents.claude(url, task, home)
    launch.command[-1] = "Bash,Read,Edit,Write,Glob,Grep"
    return launch


def of_claude(repo):
    background = {"command": "touch late", "run_in_background": True}
    slow = {"command": "sleep 2"}
    return [
        *file_tools(repo, "Read", "Write", "Edit"),
        ("Grep", {"pattern": "two"}),
        *commands("Bash"),
        ("Bash", background),
        ("Bash", slow),
    ]


def of_codex(repo):
    patches = (
        "*** Add File: new/b.txt\n+b\n*** Update File: a.txt\n@@\n-one\n+1\n",
        "*** Update File: a.txt\n@@\n-absent\n",
    )
    return [
        *(("exec_command", {"cmd": f"apply_patch <<'P'\n*** Begin Patch\n{body}*** End Patch\nP"}) for body in patches),
        ("exec_command", {"cmd": "sleep 1; touch late", "workdir": f"{repo}/sub", "yield_time_ms": 250}),
        ("exec_command", {"cmd": "sleep 2"}),
        *commands("exec_command", "cmd"),
    ]


def of_pi(repo):
    edits = [("edit", {"path": "a.txt", "edits": [{"oldText": old, "newText": "1"}]}) for old in ("two", "one", "no")]
    slow = "bash", {"command": "sleep 9; touch late", "timeout": 1}
    return [*file_tools(repo, "read", "write", "edit", "path")[:3], *edits, slow, *commands("bash")]


def of_mini(repo):
    return [*commands("bash"), ("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"})]


def of_gemini(repo):
    files = file_tools(repo, "read_file", "write_file", "replace", instruction="Change it.")
    return [*files[:3], *files[4:], ("glob", {"pattern": "*.txt"}), *commands("run_shell_command")[:-1]]


def of_qwen(repo):
    files = file_tools(repo, "read_file", "write_file", "edit")
    return [*files, ("glob", {"pattern": "*.txt"}), *commands("run_shell_command")]


def of_openhands(repo):
    def editor(command, name="a.txt", **arguments):
        return "file_editor", {"command": command, "path": f"{repo}/{name}", **arguments}

    return [
        *(editor("view", name) for name in ("a.txt", "absent", "sub")),
        *(editor("create", name, file_text="b\n") for name in ("b.txt", "a.txt")),
        *(editor("str_replace", old_str=old, new_str="1") for old in ("two", "one")),
        editor("insert", insert_line=1, new_str="in"),
        ("terminal", {"command": "read word; touch $word", "timeout": 1}),
        ("terminal", {"command": "typed", "is_input": True}),
        *commands("terminal"),
    ]


CASES = {
    "claude": (claude, of_claude),
    "codex": (real_agents.codex, of_codex),
    "pi": (real_agents.pi, of_pi),
    "mini": (real_agents.mini, of_mini),
    "gemini": (gemini, of_gemini),
    "qwen": (qwen, of_qwen),
    "openhands": (openhands, of_openhands),
}


@pytest.mark.parametrize("name", CASES)
def test_a_played_log_leaves_the_same_files_and_statuses(tmp_path, name):
    (agent, script), repo, copy = CASES[name], tmp_path / "repo", tmp_path / "copy"
    (repo / "sub").mkdir(parents=True)
    (repo / "a.txt").write_text("one\ntwo\ntwo\n")
    shutil.copytree(repo, copy)
    turns = [Turn((ToolCall(f"call_{n}", tool, json.dumps(given)),)) for n, (tool, given) in enumerate(script(repo))]
    with serving(store(tmp_path / "script.jsonl", Trajectory((*turns, Turn((Text("Done."),))), key="s"))) as model:
        log = run_agent(agent, f"{model.url}/instances/s", "# Task: t-1\nGo.", repo, tmp_path / "home")
    assert len(files_of(repo)) > 1
    with serving(log, journal=tmp_path / "journal") as service:
        player = play(f"{service.url}/instances/t-1/v1", sandbox_of(copy, repo))
        assert files_of(copy) == files_of(repo)
        assert (player.turns >= len(turns), player.unplayed) == (True, {})
        assert [service.metric(f"replay_{kind}_total") for kind in ("divergences", "drift")] == [0, 0]
