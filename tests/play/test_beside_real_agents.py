"""A real agent follows a script that uses each kind of action that it has. Its log must play to the same files."""

import json
import re
import shutil
import sys

import pytest
import real_agents
from bubblewrap import files_of, play, sandbox_of
from real_agents import ROOT, run_agent
from support import serving
from upstreams import Answer, answer_with, mock_upstream

from replay_service.dialects import chat, gemini, messages, responses
from replay_service.trajectory import Text, ToolCall, Turn, Usage

sys.path.append(str(ROOT / "tests/agents"))
import test_real_log_writers as writers

FILES = {"a.txt": "one\ntwo\ntwo\n", "crlf.txt": "a\r\nb\r\n", "sub/deep.txt": "def f():\n\tif x:\n\t\tpass"}
HELP = "Be a helper."
DIALECTS = {"/completions": chat, "/messages": messages, "/responses": responses, "enerateContent": gemini}


def commands(tool, key="command"):
    """The names of the files that they leave tell what the shell has kept."""
    lines = (
        "cat a.txt",
        "cat absent",
        "grep absent a.txt",
        "seq 30000",
        'touch "started-$PROFILE-$RC"',
        "cd sub && false",
        "touch after-failure",
        "cd /usr",
        "test -e a.txt && touch after-leaving; ls -d sub",
        "cd REPO/sub; export KEPT=1; OWN=2; f() { touch function; }",
        'touch "where-$KEPT-$OWN"; f',
        "python3 -c 'raise SystemExit(3)'",
    )
    return [(tool, {key: line}) for line in lines]


def file_tools(read, write, edit, path="file_path", **more):
    def change(name, old, new):
        return edit, {path: f"REPO/{name}", "old_string": old, "new_string": new, **more}

    yield from ((read, {path: f"REPO/{name}"}) for name in (*FILES, "absent", "sub"))
    yield write, {path: "REPO/new/b.txt", "content": "it's $HOME\n"}
    if edit:
        yield from (change("a.txt", old, "$& \\1") for old in ("two", "one", "three"))
        yield from (change("crlf.txt", "a\nb", "c\nd"), change("absent", "x", "y"), change("made.txt", "", "y"))
        yield change("sub/deep.txt", "\tif x:\n", "")


def claude(url, task, home):
    launch = real_agents.claude(url, task, home)
    launch.command[-1] = "Bash,Read,Edit,Write,Glob,Grep,Agent"
    return launch


def of_claude(last):
    yield from file_tools("Read", "Write", "Edit")
    yield "Read", {"file_path": "REPO/a.txt", "offset": 2, "limit": 1}
    yield "Edit", {"file_path": "REPO/a.txt", "old_string": "two", "new_string": "2", "replace_all": True}
    yield "Edit", {"file_path": "REPO/crlf.txt", "old_string": "c", "new_string": ""}
    yield from (("Grep", {"pattern": "2"}), ("Glob", {"pattern": "*", "path": "REPO/absent"}))
    yield from commands("Bash")
    yield "Agent", {"description": "Help", "prompt": HELP, "run_in_background": False}
    yield "Bash", {"command": "touch after-helper"}
    yield "Bash", {"command": "echo up; touch late", "run_in_background": True}
    yield "Bash", {"command": "until [ -e late ]; do sleep 0.1; done"}
    yield "Read", {"file_path": last(r"written to: (\S+\.output)")}
    yield "ToolSearch", {"query": "select:TaskStop"}
    yield "Bash", {"command": "sleep 1.5; touch stopped", "run_in_background": True}
    yield "TaskStop", {"task_id": last(r"with ID: (\w+)")}
    yield "Bash", {"command": "sleep 2"}


def of_claudes_helper():
    yield from (("Bash", {"command": line}) for line in ("touch helper; cd REPO/new", "touch helper-again"))


PATCHES = [
    f"*** Begin Patch\n{body}*** End Patch"
    for body in (
        "*** Add File: new/b.txt\n+b\n*** Update File: a.txt\n@@\n-one\n+1\n",
        "*** Update File: a.txt\n@@\n-absent\n",
        "*** Update File: crlf.txt\n@@\n a\n-b\n+c\n",
        "*** Update File: sub/deep.txt\n*** Move to: moved.txt\n@@ def f():\n-  if x:\n+\tif y:\n",
        "*** Delete File: absent\n",
    )
]
WAITS = {"cmd": "read line; touch $line; exit 4", "workdir": "REPO/sub", "tty": True, "yield_time_ms": 250}


def of_codex(last):
    yield from (("exec_command", {"cmd": f"apply_patch <<'P'\n{patch}\nP"}) for patch in PATCHES)
    yield "exec_command", WAITS
    yield "write_stdin", {"session_id": int(last(r"session ID (\d+)")), "chars": "typed\n", "yield_time_ms": 5000}
    yield from commands("exec_command", "cmd")


def of_codex_in_code(last):
    """Its default model calls the tools from JavaScript."""
    for patch in PATCHES:
        yield "exec", f"const patch = {json.dumps(patch)};\ntext(await tools.apply_patch(patch));"
    yield "exec", f"text(await tools.exec_command({json.dumps(WAITS)}))"
    session = last(r'session_id\\":(\d+)')
    yield "exec", f"text(await tools.write_stdin({{session_id: {session}, chars: 'typed\\n', yield_time_ms: 5000}}))"
    for _, arguments in commands("", "cmd"):
        yield "exec", f"const r = await tools.exec_command({json.dumps(arguments)});\ntext(r);"
    yield "exec", "const r = await tools.exec_command({cmd: `cat a.txt; false`});\ntext(r.output);"
    both = "tools.exec_command({cmd: 'touch x; echo 1'}), tools.exec_command({cmd: 'touch y; exit 2'})"
    yield "exec", f"const results = await Promise.all([{both}]);\nfor (const r of results) text(r);"


def of_pi(last):
    yield from file_tools("read", "write", None, "path")
    yield "read", {"path": "a.txt", "offset": 2, "limit": 1}
    yield "read", {"path": "a.txt", "offset": 20}
    for name, old in ("a.txt", "two"), ("a.txt", "one"), ("a.txt", "three"), ("crlf.txt", "a\nb"), ("absent", "x"):
        yield "edit", {"path": name, "edits": [{"oldText": old, "newText": "1\n$&"}]}
    both = [{"oldText": "if x", "newText": "if pass"}, {"oldText": "pass", "newText": "return"}]
    yield "edit", {"path": "sub/deep.txt", "edits": both}
    yield "bash", {"command": "sleep 9; touch late", "timeout": 1}
    yield from commands("bash")


def of_mini(last):
    yield from commands("bash")
    yield "bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}


def of_gemini(last):
    yield from file_tools("read_file", "write_file", "replace", instruction="Change it.")
    yield "read_file", {"file_path": "REPO/a.txt", "start_line": 2, "end_line": 2}
    yield from (("glob", {"pattern": "*.txt"}), ("grep_search", {"pattern": "two"}))
    yield from (("list_directory", {"dir_path": name}) for name in ("sub", "absent"))
    yield "run_shell_command", {"command": "sleep 0.5; touch late", "is_background": True, "dir_path": "sub"}
    yield "run_shell_command", {"command": "sleep 1"}
    yield from commands("run_shell_command")


def of_qwen(last):
    yield from file_tools("read_file", "write_file", "edit")
    yield "read_file", {"file_path": "REPO/a.txt", "offset": 1, "limit": 1}
    yield from (("glob", {"pattern": "*.txt"}), ("grep_search", {"pattern": "two"}))
    yield "run_shell_command", {"command": "touch late", "is_background": True}
    yield "run_shell_command", {"command": "sleep 1"}
    yield from commands("run_shell_command")


def of_openhands(last):
    def editor(command, name="a.txt", **arguments):
        return "file_editor", {"command": command, "path": f"REPO/{name}", **arguments}

    yield from (editor("view", name) for name in (*FILES, "absent", "sub"))
    yield from (editor("view", view_range=lines) for lines in ([2, 2], [20, 30]))
    yield from (editor("create", name, file_text="b\n") for name in ("b.txt", "a.txt", "new/b.txt"))
    yield from (editor("str_replace", old_str=old, new_str="1") for old in ("two", "one", "three"))
    yield editor("str_replace", "sub/deep.txt", old_str="\tif x:", new_str="\tif y:")
    yield editor("str_replace", "crlf.txt", old_str="a\nb", new_str="c\nd")
    yield from (editor("insert", insert_line=line, new_str="in") for line in (1, 20))
    yield "terminal", {"command": "read word; touch $word", "timeout": 1}
    yield "terminal", {"command": "typed", "is_input": True}
    yield "terminal", {"command": "sleep 30", "timeout": 1}
    yield "terminal", {"command": "C-c", "is_input": True}
    yield from commands("terminal")


def record(agent, script, repo, home):
    bodies = []
    steps, helping = script(lambda pattern: re.findall(pattern, json.dumps(bodies[-1]))[-1]), of_claudes_helper()

    def scripted(seen):
        dialect = next((module for path, module in DIALECTS.items() if path in seen.path), None)
        if not (dialect and seen.body):
            return Answer([b"{}"], 426)  # no websockets here
        bodies.append(body := seen.json())
        is_main = body.get("tools") or dialect is responses
        # Gemini CLI asks in a side call whether it is in a loop, until it gets JSON.
        part, call_id = Text("Done." if is_main else "{}"), f"call_{len(bodies)}"
        if is_main and (step := next(helping if HELP in json.dumps(body.get("messages", [])[:1]) else steps, None)):
            arguments = step[1] if (is_code := step[0] == "exec") else json.dumps(step[1])
            part = ToolCall(call_id, step[0], arguments.replace("REPO", str(repo)), freeform=is_code)
        reply = Turn((part,), "stop" if isinstance(part, Text) else "tool_calls", Usage(100, 10))
        return answer_with(reply, body.get("stream") or "stream" in seen.path, dialect.DIALECT, call_id)

    with mock_upstream(scripted) as model:
        log = run_agent(agent, model.url, "# Task: t-1\nGo.", repo, home, timeout=300)
    assert next(steps, None) is None
    return log


def prepare(repo, home):
    for name, text in FILES.items():
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        (repo / name).write_bytes(text.encode())
    home.mkdir()
    (home / ".profile").write_text("export PROFILE=profile\n")
    (home / ".bashrc").write_text("export RC=rc\n")


CASES = {
    "pi": (real_agents.pi, of_pi),
    "mini": (real_agents.mini, of_mini),
    "claude": (claude, of_claude),
    "codex": (real_agents.codex, of_codex),
    "codex-in-code": (real_agents.codex_on_openai, of_codex_in_code),
    "gemini": (writers.gemini, of_gemini),
    "qwen": (writers.qwen, of_qwen),
    "openhands": (writers.openhands, of_openhands),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.agents if n in ("pi", "mini") else pytest.mark.more_agents) for n in CASES],
)
def test_a_played_log_leaves_the_same_files_and_statuses(tmp_path, name):
    repo, copy, home = tmp_path / "repo", tmp_path / "copy", tmp_path / "home"
    prepare(repo, home)
    shutil.copytree(repo, copy)
    log = record(*CASES[name], repo, home)
    with serving(log) as service:
        url = f"{service.url}/instances/t-1/v1"
        at_home = "--ro-bind", home, home, "--setenv", "HOME", home
        assert play(url, sandbox_of(copy, repo, "bash", *at_home)).unplayed == {}
        assert files_of(copy) == files_of(repo)
        # On a busy machine, Qwen Code sometimes loses the output of a quick command.
        lost = service.metric("replay_drift_total", kind="output") if name == "qwen" else 0
        assert [service.metric(f"replay_{kind}_total") for kind in ("divergences", "drift")] == [0, lost]
        play(url, sandbox_of(copy, repo, "bash", *at_home, "--tmpfs", repo))
        assert service.metric("replay_divergences_total") > 0
