"""Real agents run against a scripted model, and then replay what was recorded of that run."""

import json
from contextlib import contextmanager

import pytest
import real_agents
from real_agents import (
    ANOTHER_DATE,
    DEMO_REPO,
    ONE_DATE,
    broken_repo,
    claude,
    claude_streaming,
    codex,
    is_fixed,
    mini,
    opencode,
    pi,
)
from support import DEMO, serving, store, turn
from upstreams import answer_with, mock_upstream

from replay_service.catalog.load import LoadReport, load
from replay_service.process.service import running_service
from replay_service.trajectory import Reasoning, Text, ToolCall, Trajectory, Turn

TASK = (DEMO_REPO / "TASK.md").read_text().strip()
UNMARKED_TASK = TASK.split("\n", 2)[2]
SHELL_TOOLS = {codex: ("exec_command", "cmd"), claude: ("Bash", "command"), opencode: ("bash", "command")}
more_agents = pytest.mark.more_agents
agents = pytest.mark.agents


def script_for(agent):
    """The demo's turns, in the agent's own shell tool and with no prompts to compare."""
    name, field = SHELL_TOOLS.get(agent, ("bash", "command"))

    def adapted(part):
        if isinstance(part, Text | Reasoning):
            return part
        extra = {"description": "run"} if agent is opencode else {}
        return ToolCall(part.id, name, json.dumps({field: json.loads(part.arguments)["command"], **extra}))

    demo = next(load([DEMO], LoadReport()))
    return Trajectory(tuple(Turn(tuple(map(adapted, t.parts)), t.finish_reason, t.usage) for t in demo.turns), key="s")


@pytest.fixture
def run(tmp_path):
    """Runs an agent in a fresh repository, each time in another directory, and after the first on another date."""
    count = iter(range(10))

    def run_once(agent, url, task=TASK, sabotage=lambda repo: None):
        number = next(count)
        folder = tmp_path / f"run {number}"
        repo = broken_repo(folder / "repo")
        sabotage(repo)
        zone = ANOTHER_DATE if number else ONE_DATE
        return real_agents.run_agent(agent, url, task, repo, folder / "home", zone=zone), repo

    return run_once


@contextmanager
def scripted_model(agent, tmp_path):
    with serving(store(tmp_path / "script.jsonl", script_for(agent))) as model:
        yield f"{model.url}/instances/s"


def problems(service):
    return service.metric("replay_misses_total"), service.metric("replay_divergences_total")


def finishes_despite_cut_streams(run, agent, source, task):
    with serving(source, strict=True, fault=["cut=0.4"]) as service:
        _, repo = run(agent, service.url, task)
        assert service.metric("replay_requests_total", outcome="fault") > 0
        return is_fixed(repo) and problems(service) == (0, 0) and service.metric("replay_drift_total") == 0


def break_check(repo):
    (repo / "check.py").write_text("raise SystemExit(7)")


@pytest.mark.parametrize(
    ("agent", "task"),
    [
        pytest.param(pi, TASK, marks=agents, id="pi"),
        pytest.param(mini, UNMARKED_TASK, marks=agents, id="mini-swe-agent"),
        pytest.param(codex, UNMARKED_TASK, marks=more_agents, id="codex"),
        pytest.param(claude, UNMARKED_TASK, marks=more_agents, id="claude-code"),
    ],
)
def test_an_agent_replays_its_recording_and_its_own_log_and_sabotage_shows(run, tmp_path, agent, task):
    recording = tmp_path / "recording.jsonl"
    with (
        scripted_model(agent, tmp_path) as url,
        running_service(["record", "--upstream", f"{url}/v1", "-o", recording]) as recorder,
    ):
        log, _ = run(agent, recorder.url, task)
    assert len(list(load([recording], LoadReport()))) == 1
    with serving(recording, strict=True) as service:
        _, repo = run(agent, service.url, task)
        assert (is_fixed(repo), problems(service), service.metric("replay_drift_total")) == (True, (0, 0), 0)
    paced = ["--tokenizer", "openai-community/gpt2", "--inter-token-time", "5"]
    with running_service(["serve", log, "--strict", *paced]) as service:
        _, repo = run(agent, service.url, task)
        assert (is_fixed(repo), problems(service)) == (True, (0, 0))
        assert service.metric("replay_drift_total") == 0
        assert service.metric("replay_requests_total", outcome="hit") == (4 if agent is mini else 5)
    with serving(log) as service:
        run(agent, service.url, task, break_check)
        assert service.metric("replay_divergences_total", kind="tool_status") == 2
        assert service.metric("replay_drift_total", kind="output") > 0
    for source in (recording, log) if agent in (codex, claude) else ():  # they keep what came of a cut reply
        assert finishes_despite_cut_streams(run, agent, source, task)


@more_agents
def test_claude_code_replays_what_it_printed(run, tmp_path):
    with scripted_model(claude, tmp_path) as url:
        log, _ = run(claude_streaming, url, UNMARKED_TASK)
    (printed,) = load([log], LoadReport())
    tokens = [[t.usage.completion_tokens for t in kept.turns] for kept in (printed, script_for(claude))]
    assert tokens[0] == tokens[1]
    with serving(log, strict=True) as service:
        _, repo = run(claude, f"{service.url}/instances/{printed.session}", UNMARKED_TASK)
        assert (is_fixed(repo), problems(service)) == (True, (0, 0))
        assert service.metric("replay_requests_total", outcome="hit") == 5


@agents
@pytest.mark.parametrize("agent", [pi, mini])
def test_the_bundled_demo_replays(run, agent):
    with serving(DEMO) as service:
        _, repo = run(agent, service.url)
        assert (is_fixed(repo), problems(service)) == (True, (0, 0))


@agents
def test_pi_ends_at_the_recorded_result_under_20_percent_faults(run):
    # The seed is one whose draws for the demo hold all five kinds.
    faults = [f"--fault={kind}=0.04" for kind in ("429", "500", "503", "cut", "stall")]
    with running_service(["serve", DEMO, *faults, "--stall-time", "500", "--seed", "766"]) as service:
        log, repo = run(pi, service.url)
        assert (is_fixed(repo), problems(service)) == (True, (0, 0))
        assert service.metric("replay_requests_total", outcome="fault") == 5
    replayed, demo = (next(load([path], LoadReport())) for path in (log, DEMO))
    assert [(t.text, t.calls) for t in replayed.turns] == [(t.text, t.calls) for t in demo.turns]


@more_agents
def test_opencode_is_recorded_and_replayed_with_its_title_call(run, tmp_path):
    output = tmp_path / "recording.jsonl"

    def scripted(seen):
        body = seen.json()
        count = sum(message["role"] == "assistant" for message in body["messages"])
        return answer_with(
            script_for(opencode).turns[count] if body.get("tools") else turn("Fix the median"), stream=True
        )

    with (
        mock_upstream(scripted) as upstream,
        running_service(["record", "--upstream", upstream.url, "-o", output]) as recorder,
    ):
        run(opencode, recorder.url, UNMARKED_TASK)
    (recorded,) = load([output], LoadReport())
    assert ([t.text for t in recorded.turns if t.side], len(recorded.turns)) == (["Fix the median"], 6)
    with serving(output, strict=True) as service:
        _, repo = run(opencode, service.url, UNMARKED_TASK)
        assert (is_fixed(repo), problems(service)) == (True, (0, 0))
        assert service.metric("replay_requests_total", outcome="hit") == 6
    assert finishes_despite_cut_streams(run, opencode, output, UNMARKED_TASK)
