"""The traffic and logs of real agents, which `make_captures.py` took against a scripted model."""

import json
import random
from pathlib import Path

import pytest
from public_surface import post, rows, upstream
from support import serving

AGENTS = sorted(path.parent for path in Path(__file__).parent.glob("*/wire.jsonl"))


def each(folders):
    return pytest.mark.parametrize("agent", folders, ids=lambda folder: folder.name)


def _chat(events):
    text, calls = "", {}
    for choice in (choice for event in events for choice in event["choices"]):
        message = choice.get("delta", choice.get("message"))
        text += message.get("content") or ""
        for position, piece in enumerate(message.get("tool_calls") or []):
            call = calls.setdefault(piece.get("index", position), [piece.get("id"), piece["function"].get("name"), ""])
            call[2] += piece["function"].get("arguments", "")
    return text, list(calls.values())


def _responses(events):
    text, calls = "", {}
    for event in events:
        if event["type"] == "response.output_text.delta":
            text += event["delta"]
        elif event["type"] == "response.output_item.added" and event["item"]["type"] == "function_call":
            calls[event["output_index"]] = [event["item"]["call_id"], event["item"]["name"], ""]
        elif event["type"] == "response.function_call_arguments.delta":
            calls[event["output_index"]][2] += event["delta"]
    return text, list(calls.values())


def _messages(events):
    text, calls = "", {}
    for event in events:
        block, delta = event.get("content_block", {}), event.get("delta", {})
        text += delta.get("text", "")
        if block.get("type") == "tool_use":
            calls[event["index"]] = [block["id"], block["name"], ""]
        elif delta.get("type") == "input_json_delta":
            calls[event["index"]][2] += delta["partial_json"]
    return text, list(calls.values())


def content_of(call, body, arguments):
    """The text and the tool calls in a reply. Only Chat Completions was also captured without a stream."""
    data = [line[5:] for line in body.split("\n") if line.startswith("data:")] if call["body"].get("stream") else [body]
    events = [json.loads(item) for item in data if item.strip() != "[DONE]"]
    route = call["path"].partition("?")[0].rpartition("/")[2]
    text, calls = {"completions": _chat, "responses": _responses, "messages": _messages}[route](events)
    assert text
    return text, [(id_, name, arguments(raw)) for id_, name, raw in calls]


def check(client, calls, arguments):
    for call in calls:
        reply = post(client, call)
        assert (reply.status_code, reply.headers["x-replay-outcome"]) == (200, "hit"), reply.text
        assert content_of(call, reply.text, arguments) == content_of(call, call["response"]["body"], arguments)
    counters = ("replay_misses_total", "replay_divergences_total")
    lines = [line for line in client.get("/metrics").text.splitlines() if line.startswith(counters)]
    assert {float(line.split()[-1]) for line in lines} == {0}


@each([agent for agent in AGENTS if (agent / "log").exists()])
def test_an_agents_own_log_answers_its_requests(agent):
    with serving(agent / "log") as server:
        check(
            server.http, rows(agent / "wire.jsonl"), json.loads if agent.name == "claude-code" else str
        )  # it logs values


@each(AGENTS)
def test_recorded_traffic_is_served_exactly_in_any_order(agent, tmp_path):
    calls, output = rows(agent / "wire.jsonl"), tmp_path / "recording.jsonl"
    with (
        upstream(call["response"] for call in calls) as url,
        serving(upstream=url, output=output) as recorder,
    ):
        assert [post(recorder.http, call).text for call in calls] == [call["response"]["body"] for call in calls]
    with serving(output) as server:
        assert server.metric("replay_trajectories") == 1
        check(server.http, [*reversed(calls), *calls, *random.Random(1).sample(calls, len(calls))], str)
