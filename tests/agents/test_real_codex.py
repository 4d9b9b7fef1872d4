"""Real Codex on its built-in provider, against a scripted model: a pause, a sub-agent and a remote compaction."""

import json

import pytest
from real_agents import ANOTHER_DATE, ONE_DATE, codex_on_openai, run_agent
from support import serving
from upstreams import Answer, answer_with, mock_upstream

from replay_service.catalog.load import LoadReport, load
from replay_service.dialects import responses
from replay_service.process.service import running_service
from replay_service.trajectory import Opaque, Text, ToolCall, Turn, Usage

pytestmark = pytest.mark.more_agents
FILES = {"before.txt": "one\n", "helper.txt": "two\n", "after.txt": "three\n"}


def _reply(*parts, finish_reason="stop", prompt_tokens=100):
    return Turn(parts, finish_reason, Usage(prompt_tokens, 10))


def _shell(call_id, command):
    code = f"text((await tools.exec_command({json.dumps({'cmd': command})})).output)"
    return ToolCall(call_id, "exec", code, freeform=True)


def _collaborate(call_id, name, **arguments):
    return ToolCall(call_id, name, json.dumps(arguments), namespace="collaboration")


def _item(kind, **fields):
    return Opaque(responses.NAME, {"type": kind, **fields})


WEB_SEARCH = _item("web_search_call", id="ws_1", status="completed", action={"type": "search", "query": "files"})
TOOL_SEARCH = _item("tool_search_call", call_id="t1", execution="client", arguments={"query": "files"})
SCRIPTS = {
    "/root": [
        _reply(Text("Let me think."), finish_reason="pause"),
        _reply(WEB_SEARCH, _shell("c1", "echo one >> before.txt")),
        _reply(TOOL_SEARCH),
        _reply(_collaborate("c2", "spawn_agent", task_name="helper", message="Write helper.txt.")),
        _reply(_collaborate("c3", "wait_agent")),
        _reply(_shell("c4", "cat helper.txt"), prompt_tokens=60_000),
        _reply(_item("compaction", id="cmp_1", encrypted_content="c2VhbGVk")),
        _reply(_shell("c5", "echo three >> after.txt")),
        _reply(Text("All three are written.")),
    ],
    # It sleeps so that its report always comes while the parent waits.
    "/root/helper": [_reply(_shell("h1", "sleep 2; echo two >> helper.txt")), _reply(Text("Written."))],
}


def _files_made(url, folder, zone):
    repo = folder / "the repo"
    repo.mkdir(parents=True)
    log = run_agent(codex_on_openai, url, "Write three files, one by a sub-agent.", repo, folder / "home", zone=zone)
    return {path.name: path.read_text() for path in repo.glob("*.txt")}, log


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder, scripts = tmp_path_factory.mktemp("codex"), {name: iter(turns) for name, turns in SCRIPTS.items()}

    def scripted(seen):
        if not seen.body:
            return Answer([b"{}"], 426)  # no websockets here
        reply = next(scripts[json.loads(seen.headers["x-codex-turn-metadata"])["agent_name"]])
        return answer_with(reply, stream=True, dialect=responses.DIALECT, reply_id=str(len(upstream.seen)))

    with (
        mock_upstream(scripted) as upstream,
        running_service(["record", "--upstream", upstream.url, "-o", folder / "run.jsonl"]) as recorder,
    ):
        files, rollouts = _files_made(recorder.url, folder, ONE_DATE)
    assert files == FILES
    assert [list(rest) for rest in scripts.values()] == [[], []]
    return {"proxy": folder / "run.jsonl", "rollouts": rollouts}


@pytest.mark.parametrize("source", ["proxy", "rollouts"])
def test_the_runs_are_the_parent_and_its_sub_agent(recorded, source):
    parent, child = sorted(load([recorded[source]], LoadReport()), key=lambda run: run.parent_session is not None)
    assert (parent.parent_session, child.parent_session) == (None, parent.session)
    for run, script in zip((parent, child), SCRIPTS.values(), strict=True):
        assert [turn.as_message() for turn in run.turns] == [turn.as_message() for turn in script]
    assert [number for number, turn in enumerate(parent.turns) if turn.side] == [6]
    assert [number for number, turn in enumerate(parent.turns) if turn.finish_reason == "pause"] == [0]


@pytest.mark.parametrize("source", ["proxy", "rollouts"])
def test_a_strict_replay_makes_the_same_files(recorded, source, tmp_path):
    with serving(recorded[source], strict=True) as service:
        assert _files_made(service.url, tmp_path, ANOTHER_DATE)[0] == FILES
        served = [service.metric("replay_requests_total", outcome=outcome) for outcome in ("hit", "shifted")]
        assert sum(served) == sum(map(len, SCRIPTS.values()))
        assert (service.metric("replay_misses_total"), service.metric("replay_divergences_total")) == (0, 0)
