"""Real agent frameworks are recorded against a scripted model, and replay on another date."""

import pytest
from real_agents import ANOTHER_DATE, ONE_DATE, agents_sdk, run_agent, smolagents
from support import serving, turn
from upstreams import answer_with, mock_upstream

from replay_service.catalog.load import LoadReport, load
from replay_service.dialects import responses
from replay_service.process.service import running_service
from replay_service.trajectory import ToolCall, Turn


def model_for_smolagents(seen):
    has_result = any(message["role"] == "assistant" for message in seen.json()["messages"])
    code = 'final_answer(f"{count} bolts")' if has_result else 'count = stock("bolts")\nprint(count)'
    return answer_with(turn(f"Thought: on we go.\n<code>\n{code}\n"))


def model_for_agents_sdk(seen):
    body = seen.json()
    if not body["tools"]:
        reply = turn("SAFE")
    elif len(body["input"]) == 1:
        reply = Turn((ToolCall("call_1", "stock", '{"item": "bolts"}'),), "tool_calls")
    else:
        reply = turn(f"{body['input'][-1]['output']} bolts")
    return answer_with(reply, dialect=responses.DIALECT)


@pytest.mark.more_agents
@pytest.mark.parametrize(
    ("framework", "model", "turns"),
    [(smolagents, model_for_smolagents, [2]), (agents_sdk, model_for_agents_sdk, [1, 2])],
)
def test_a_strict_replay_on_another_date_gives_the_same_result(tmp_path, framework, model, turns):
    def run(url, name, zone):
        (tmp_path / name).mkdir()
        run_agent(framework, url, "How many bolts have we?", tmp_path / name, tmp_path / name / "home", zone=zone)
        return (tmp_path / name / "result.txt").read_text().split("\n")

    output = tmp_path / "run.jsonl"
    with (
        mock_upstream(model) as upstream,
        running_service(["record", "--upstream", upstream.url, "-o", output]) as recorder,
    ):
        recorded_date, recorded = run(recorder.url, "recorded", ONE_DATE)
    assert sorted(len(kept.turns) for kept in load([output], LoadReport())) == turns
    with serving(output, strict=True, fresh=["dates"]) as service:
        replayed_date, replayed = run(service.url, "replayed", ANOTHER_DATE)
        assert (recorded, replayed) == ("5 bolts", "5 bolts")
        assert replayed_date != recorded_date
        assert service.metric("replay_requests_total", outcome="hit") == sum(turns)
        assert service.metric("replay_divergences_total") == 0
