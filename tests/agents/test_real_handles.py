"""Real agents make up handles for background commands and sub-agents, and the model's later calls quote them."""

import json
import re
from collections import namedtuple

import pytest
from real_agents import claude, codex, codex_on_openai, run_agent
from support import serving
from upstreams import Answer, answer_with, mock_upstream

from replay_service.dialects import messages, responses
from replay_service.process.service import running_service
from replay_service.trajectory import Text, ToolCall, Turn, Usage

pytestmark = pytest.mark.more_agents
# It waits for a line, so only a call with the right session id lets it finish.
WAITS = {"cmd": "read line; echo $line > result.txt", "tty": True, "yield_time_ms": 250}


def call(name, **arguments):
    return name, json.dumps(arguments)


def last(pattern, history):
    return re.findall(pattern, history)[-1]


def polling(history):
    yield call("exec_command", **WAITS)
    session = int(last(r"session ID (\d+)", history()))
    yield call("write_stdin", session_id=session, chars="done\n", yield_time_ms=5000)


def polling_in_code(history):
    yield "exec", f"text(await tools.exec_command({json.dumps(WAITS)}))"
    session = last(r"session_id\W+(\d+)", history())
    yield "exec", f'text(await tools.write_stdin({{session_id: {session}, chars: "done\\n", yield_time_ms: 5000}}))'


def in_background(history):
    # Each `sleep 3` lets a notification arrive at the same turn in every run.
    yield call("Bash", command="sleep 1; echo done", run_in_background=True)
    yield call("Bash", command="sleep 3")
    yield call("Read", file_path=last(r"written to: (\S+\.output)", history()))
    yield call("ToolSearch", query="select:SendMessage,TaskStop")
    yield call("Bash", command="sleep 30", run_in_background=True)
    yield call("TaskStop", task_id=last(r"with ID: (\w+)", history()))
    yield call("Agent", description="Help", prompt="Be a helper.", run_in_background=False)
    yield call("SendMessage", to=last(r"agentId: (\w+)", history()), summary="Again", message="Once more.")
    yield call("Bash", command="sleep 3; echo done > result.txt")


Recorded = namedtuple("Recorded", "agent calls sources")


def run(agent, url, folder):
    """Whether the agent came to the end of its work."""
    (folder / "repo").mkdir(parents=True)
    log = run_agent(agent, url, "Run it in the background.", folder / "repo", folder / "home")
    return [path.read_text() for path in (folder / "repo").glob("*.txt")] == ["done\n"], log


@pytest.fixture(
    scope="module",
    params=[(codex, polling), (codex_on_openai, polling_in_code), (claude, in_background)],
    ids=["codex", "codex-in-code", "claude-code"],
)
def recorded(request, tmp_path_factory):
    (agent, script), folder, bodies = request.param, tmp_path_factory.mktemp("handles"), []
    steps = script(lambda: json.dumps(bodies[-1].get("input") or bodies[-1]["messages"]))

    def scripted(seen):
        if not seen.body:
            return Answer([b"{}"], 426)  # no websockets here
        bodies.append(body := seen.json())
        is_helper = "Be a helper." in json.dumps(body.get("messages", [])[:1])
        step, number = None if is_helper else next(steps, None), len(bodies)
        part = ToolCall(f"call_{number}", *step, freeform=step[0] == "exec") if step else Text(f"Done ({number}).")
        reply = Turn((part,), "tool_calls" if step else "stop", Usage(100, 10))
        dialect = (messages if agent is claude else responses).DIALECT
        return answer_with(reply, True, dialect, str(number))

    with (
        mock_upstream(scripted) as upstream,
        running_service(["record", "--upstream", upstream.url, "-o", folder / "run.jsonl"]) as recorder,
    ):
        has_finished, log = run(agent, recorder.url, folder)
    assert has_finished
    return Recorded(agent, len(bodies), {"proxy": folder / "run.jsonl", "log": log})


@pytest.mark.parametrize("source", ["proxy", "log"])
def test_a_strict_replay_finishes_with_fresh_handles(recorded, source, tmp_path):
    with serving(recorded.sources[source], strict=True, fresh=["agent"]) as service:
        assert run(recorded.agent, service.url, tmp_path)[0]
        hits = service.metric("replay_requests_total", outcome="hit")
        assert (hits, service.metric("replay_requests_total")) == (recorded.calls, recorded.calls)
        assert service.metric("replay_fresh_values_total") > 0


@pytest.mark.parametrize("source", ["proxy", "log"])
def test_without_that_the_old_handle_is_stale(recorded, source, tmp_path):
    with serving(recorded.sources[source], on_divergence="error") as service:
        assert not run(recorded.agent, service.url, tmp_path)[0]
        assert (
            0 < service.metric("replay_divergences_total", kind="stale") == service.metric("replay_divergences_total")
        )
        assert "--fresh agent" in service.http.get("/incidents").text
