"""When a tool's result counts as a divergence."""

import pytest
from support import history, result, text_of, trajectory, turn, user

from replay_service.agents import profile_named
from replay_service.matching.status import compare
from replay_service.trajectory import Message, ToolCall


def diverges(recorded, observed, agent=None, tool="bash"):
    calls = [ToolCall("c", tool, "{}")] if tool else []
    reply = Message("assistant", calls=tuple(calls))
    (comparison,) = compare(reply, [recorded], reply, [observed], profile_named(agent))
    return comparison.diverged


def pi(code, out="out"):
    return result("c", f"{out}\n\nCommand exited with code {code}" if code else out)


RENDERINGS = {
    "pi": ("pi", pi),
    "pi, agent unknown": (None, pi),
    "pi through a bridge": ("pi", lambda code, out: result("c", f"returncode: {code}\n{out}", is_error=None)),
    "mini-swe-agent": (None, lambda code, out: result("c", f'{{\n  "returncode": {code},\n  "output": "{out}"}}')),
    "mini-swe-agent, text": (None, lambda code, out: user(f"<returncode>{code}</returncode>\n<output>{out}</output>")),
    "codex": (
        "codex",
        lambda code, out: result("c", f"Chunk ID: 1\nWall time: 0\nProcess exited with code {code}\n{out}"),
    ),
    "codex, shell": ("codex", lambda code, out: result("c", f"Exit code: {code}\nWall time: 0\nOutput:\n{out}")),
    "claude-code": (
        "claude-code",
        lambda code, out: result("c", f"Exit code {code}\n{out}" if code else out, is_error=code != 0),
    ),
    "openhands": (None, lambda code, out: result("c", f"{out}\n[Command finished with exit code {code}]")),
}


@pytest.mark.parametrize("name", RENDERINGS)
@pytest.mark.parametrize(("then", "now"), [(0, 0), (0, 3), (3, 0), (3, 4), (3, 3)])
def test_a_changed_exit_code_diverges_and_changed_output_does_not(name, then, now):
    agent, render = RENDERINGS[name]
    tool = None if name.endswith("text") else "bash"
    assert diverges(render(then, "took 1 s"), render(now, "took 2 s"), agent, tool) == (then != now)


@pytest.mark.parametrize(
    ("agent", "tool", "worked", "failed"),
    [
        ("pi", "edit", "Successfully replaced 1 block(s) in a.py.", "Could not find the exact text in a.py."),
        ("pi", "read", "returncode: 3 is this file's text", "ENOENT: no such file or directory"),
        ("pi", "write", "Wrote a.py", "write: failed for a.py"),
        ("pi", "bash", "done", "partial\n\nCommand timed out after 5 seconds"),
        ("codex", "exec_command", "Wall time: 0\nOutput:\nExit code: 0\n", "apply_patch verification failed: no file"),
    ],
)
def test_a_failure_without_a_code_diverges_both_ways(agent, tool, worked, failed):
    assert diverges(result("c", worked), result("c", failed), agent, tool)
    assert diverges(result("c", failed), result("c", worked), agent, tool)
    assert not diverges(result("c", failed), result("c", failed.replace("a.py", "b.py")), agent, tool)


@pytest.mark.parametrize(
    ("recorded", "observed", "agent"),
    [
        (result("c", "FAIL"), result("c", "OK"), "opencode"),
        (result("c", ""), pi(3), "pi"),
        (result("c", "Process exited with code 3"), result("c", "Process running with session ID 1"), "codex"),
        (result("c", "same", exit_code=3), result("c", "same", is_error=False), None),
        (result("c", "odd failure in /a", is_error=True), result("c", "odd failure in /b"), "pi"),
        (result("c", "a", is_error=False), result("c", "Command exited with code 7\n"), "pi"),
        (result("c", "Exit code: 1", is_error=False), result("c", "Exit code: 2", is_error=False), "claude-code"),
    ],
)
def test_an_unknown_status_or_the_same_output_is_no_divergence(recorded, observed, agent):
    assert not diverges(recorded, observed, agent)


def test_a_recorded_code_with_no_text_is_compared():
    assert diverges(result("c", "", exit_code=3), pi(0), "pi")
    assert diverges(result("c", "", exit_code=0), pi(3), "pi")
    assert not diverges(result("c", "", exit_code=3), pi(3), "pi")


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({}, "next"),
        ({"validate_observations": True}, ""),
        ({"on_divergence": "stop"}, ""),
        ({"on_divergence": "error"}, None),
    ],
)
def test_parallel_results_pair_by_id_and_the_policy_says_what_is_served(serve, options, answer):
    results = [result("x", "returncode: 0"), result("y", "returncode: 3")]
    recorded = trajectory(user("# Task: a"), turn("", "x", "y"), *results, turn("next"))
    server, start = serve(recorded, **options), history(recorded, 1)[:2]
    assert server.chat([*start, *reversed(results)]).headers["x-replay-outcome"] == "hit"
    response = server.chat([*start, result("y", "returncode: 0"), result("x", "returncode: 3")])
    assert response.headers["x-replay-outcome"] == "diverged"
    if answer is None:
        assert "'bash' gave exit 3, but exit 0 in the recording" in response.json()["error"]["message"]
    else:
        assert text_of(response) == answer
    assert server.metric("replay_divergences_total", kind="tool_status") == 1


def test_one_agents_patterns_are_not_read_into_anothers_output():
    printed = [result("c", f'{{"returncode": {code}}}') for code in (0, 3)]
    assert diverges(*printed, None)
    assert not any(diverges(*printed, agent) for agent in ("pi", "terminus-2", "claude-code"))


def test_a_recording_replayed_by_another_agent_still_diverges():
    assert diverges(pi(0), result("c", '{"returncode": 3}'), "pi")
    assert not diverges(pi(3), result("c", '{"returncode": 3}'), "pi")
