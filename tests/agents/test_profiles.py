"""What a profile excuses, in the words that the real agents use."""

import json

import pytest
from support import result, serving, store, trajectory, turn, user

from replay_service.trajectory import Message, ToolCall, Turn

TASK = user("# Task: t-1\nRun it.")
FOLDERS = [f"/tmp/claude-0/-work/{digit * 8}-c338-470e-85f4-63ab6ba6f830/tasks" for digit in "12"]


@pytest.mark.parametrize(
    ("agent", "output", "arguments", "old", "new"),
    [
        ("codex", "Process running with session ID {}", '{{"session_id": {}}}', "29911", "81645"),
        ("claude-code", "Command running in background with ID: {}.", '{{"task_id": "{}"}}', "buspel51g", "b5q7ohba9"),
        ("claude-code", "agentId: {0} (to: '{0}')", '{{"to": "{}"}}', "a4aa6bf84b3c9b172", "a322518554b72fa8f"),
        ("claude-code", "written to: {}/b5q7ohba9.output.", '{{"file_path": "{}/b5q7ohba9.output"}}', *FOLDERS),
    ],
)
def test_a_new_handle_is_stale_or_else_renewed(tmp_path, agent, output, arguments, old, new):
    first, second = turn("", "c1"), Turn((ToolCall("c2", "poll", arguments.format(old)),))
    path = store(tmp_path / "run.jsonl", trajectory(TASK, first, result("c1", output.format(old)), second, agent=agent))
    request = [TASK, first.as_message(), result("c1", output.format(new))]
    with serving(path) as service:
        service.chat(request)
        assert service.metric("replay_divergences_total", kind="stale") == 1
    with serving(path, strict=True, fresh=["agent"]) as service:
        (call,) = service.chat(request).json()["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == json.loads(arguments.format(new))


@pytest.mark.parametrize(("agent", "outcome"), [("opencode", "shifted"), ("pi", "diverged")])
def test_an_empty_reply_is_a_cut_one_only_where_the_agent_keeps_those(tmp_path, agent, outcome):
    first = turn("Looking.", "c1")
    path = store(tmp_path / "run.jsonl", trajectory(TASK, first, result("c1"), turn("Done."), agent=agent))
    with serving(path) as service:
        reply = service.chat([TASK, Message("assistant", ""), first.as_message(), result("c1")])
        assert reply.headers["x-replay-outcome"] == outcome
