"""The agents that `.ci/install-log-writers` installs run against a scripted model, and then replay their own logs."""

import json
from functools import partial

import pytest
from real_agents import ANOTHER_DATE, DEMO_REPO, ONE_DATE, ROOT, TOOLS, Launch, broken_repo, is_fixed, run_agent
from support import serving, store, turn
from upstreams import answer_with, mock_upstream

from replay_service.catalog.load import LoadReport, load
from replay_service.trajectory import Text, ToolCall, Trajectory, Turn

pytestmark = pytest.mark.more_agents

TASK = (DEMO_REPO / "TASK.md").read_text().strip().split("\n", 2)[2]
NODE_TOOLS = TOOLS / "gemini/node_modules"


def openhands(url, task, home, max_events=100):
    log = home / "conversations"
    command = [TOOLS / "openhands/bin/python", ROOT / "tests/openhands_agent.py", f"{url}/v1", task, log, max_events]
    return Launch(list(map(str, command)), {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}, log)


def _write_settings(folder, **settings):
    folder.mkdir()
    (folder / "settings.json").write_text(json.dumps({"privacy": {"usageStatisticsEnabled": False}, **settings}))


def gemini(url, task, home):
    _write_settings(home / ".gemini", security={"auth": {"selectedType": "gemini-api-key"}})
    environment = {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": "dummy", "GEMINI_CLI_TRUST_WORKSPACE": "true"}
    command = [str(NODE_TOOLS / ".bin/gemini"), "-m", "gemini-2.5-flash", "--yolo", "-p", task]
    return Launch(command, environment, home / ".gemini/tmp")


def qwen(url, task, home, package="@qwen-code/qwen-code"):
    _write_settings(home / ".qwen", memory={"enableManagedAutoMemory": False})
    command = ["node", str(NODE_TOOLS / package / "cli.js"), "--auth-type", "openai", "-m", "replay", "--yolo", task]
    return Launch(command, {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "dummy"}, home / ".qwen/projects")


def older_qwen(url, task, home):
    return qwen(url, task, home, "older-qwen")


def script(tool):
    """The demo's task in five turns, with `tool` for a shell. Gemini CLI allows no redirection in a command."""
    fix = "sed -i 's|return ordered.middle.|return (ordered[middle] + ordered[-middle - 1]) / 2|' stats.py"
    steps = [["cat stats.py", "ls"], ["python3 -B check.py"], [fix], ["python3 -B check.py"], []]
    turns = []
    for number, commands in enumerate(steps):
        calls = [ToolCall(f"call_{number}{n}", tool, json.dumps({"command": c})) for n, c in enumerate(commands)]
        turns.append(Turn((Text(f"Step {number}."), *calls)))
    return turns


def run(agent, url, folder, check=None):
    repo = broken_repo(folder / "repo")
    if check:
        (repo / "check.py").write_text(check)
    zone = ONE_DATE if folder.name == "live" else ANOTHER_DATE
    return run_agent(agent, url, TASK, repo, folder / "home", timeout=300, zone=zone), repo


def outcome(service, repo):
    counted = [service.metric(f"replay_{name}_total") for name in ("misses", "divergences")]
    return is_fixed(repo), service.metric("replay_requests_total", outcome="hit"), *counted


def test_openhands_replays_a_log_with_a_summary(tmp_path):
    agent, replies = partial(openhands, max_events=8), iter(script("terminal"))

    def scripted(seen):
        return answer_with(next(replies) if seen.json().get("tools") else turn("So far, so good."), stream=False)

    with mock_upstream(scripted) as upstream:
        log, _ = run(agent, upstream.url.removesuffix("/v1"), tmp_path / "live")
    (recorded,) = load([log], LoadReport())
    assert [t.text for t in recorded.turns if t.side] == ["So far, so good."]
    with serving(log) as service:
        _, repo = run(agent, service.url, tmp_path / "replay")
        assert outcome(service, repo) == (True, 4, 0, 0)
        assert service.metric("replay_requests_total", outcome="shifted") == 2  # the turns after the summary


@pytest.mark.parametrize(
    ("agent", "tool"),
    [(openhands, "terminal"), *((agent, "run_shell_command") for agent in (gemini, qwen, older_qwen))],
)
def test_an_agent_replays_its_own_log_and_sabotage_shows(tmp_path, agent, tool):
    # The older Qwen Code's made-up opening exchange counts as a turn.
    turns = [turn("Got it. Thanks for the context!")] * (agent is older_qwen) + script(tool)
    with serving(store(tmp_path / "script.jsonl", Trajectory(tuple(turns), key="s"))) as model:
        log, _ = run(agent, f"{model.url}/instances/s", tmp_path / "live")
    with serving(log) as service:
        _, repo = run(agent, service.url, tmp_path / "replay")
        assert outcome(service, repo) == (True, 5, 0, 0)
        # On a busy machine, Qwen Code sometimes loses the output of a quick command.
        lost = service.metric("replay_drift_total", kind="output") if agent in (qwen, older_qwen) else 0
        assert service.metric("replay_drift_total") == lost
        run(agent, service.url, tmp_path / "sabotaged", check="raise SystemExit(7)")
        assert service.metric("replay_divergences_total", kind="tool_status") == 2
