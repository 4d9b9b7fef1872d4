import json

import pytest
from log_samples import (
    ANSWER,
    TASK,
    claude,
    claude_call,
    claude_reply,
    claude_result,
    claude_run,
    claude_user,
    histories,
    read,
    user,
    write,
)

from replay_service.trajectory import Reasoning, Timing, Usage

START = [claude_user(TASK), claude_reply("m1", claude_call("c1")), claude_result("c1")]


def test_a_call_is_merged_across_results_and_forks(run_of):
    thinking = {"type": "thinking", "thinking": "hm", "signature": "s"}
    lines = [claude_user(TASK), claude_reply("m1", thinking, 1), claude_reply("m1", claude_call("c1"), 9)]
    lines += [claude_result("c1"), claude_reply("m1", claude_call("c2"), 2, parentUuid="u2"), claude_result("c2")]
    preamble = [{"type": "summary", "summary": "x"}, {"type": "file-history-snapshot"}]
    run = run_of(preamble + claude([*lines, claude_reply("m2", ANSWER)]))
    first, last = run.turns
    assert (first.parts[0], [call.id for call in first.calls]) == (Reasoning("hm", "s"), ["c1", "c2"])
    assert (first.usage, first.timing, first.rebuilt) == (Usage(30, 9, 20), Timing(60, None, 4), True)
    assert [(result.call_id, result.is_error) for result in last.inputs] == [("c1", True), ("c2", True)]
    assert (run.agent, run.model, last.rebuilt) == ("claude-code", "m", False)


def test_user_lines_in_a_row_are_one_message(run_of):
    command = {"type": "system", "subtype": "local_command", "content": "<model/>"}
    lines = [claude_user("<caveat/>", isMeta=True), command, claude_user(TASK), claude_reply("m1", ANSWER)]
    assert histories(run_of(claude(lines))) == [[("user", f"<caveat/><model/>{TASK}")]]


def test_logged_requests_give_injected_context_and_tools(run_of):
    blobs = {"a": user(f"<reminder/>{TASK}"), "b": {"role": "system", "content": "It is Monday."}}
    shape = {"system": [{"text": "Be brief."}], "tools": [{"name": "bash", "input_schema": {"type": "object"}}]}
    requests = [{"type": "api-request-blob", "hash": name, "message": blob} for name, blob in blobs.items()]
    requests += [
        {"type": "api-request-shape", "shapeHash": "h", "shape": shape},
        {"type": "api-request", "id": "q1", "shapeHash": "h", "keep": 0, "tail": ["a"]},
        {"type": "api-request", "id": "q2", "shapeHash": "h", "keep": 1, "tail": ["x", "y", "b"]},
    ]
    lines = [START[0], {**START[1], "requestRef": "q1"}, START[2], claude_reply("m2", ANSWER, requestRef="q2")]
    run = run_of(requests + claude(lines))
    texts = [text for _, text in histories(run)[-1]]
    assert texts == ["Be brief.", f"<reminder/>{TASK}", "", "no rule", "It is Monday."]
    assert run.turns[0].tools[0]["parameters"] == {"type": "object"}


def test_logged_requests_give_later_tools_and_a_call_as_it_was_sent(run_of):
    sent = {**claude_call("c1"), "input": {"to": "helper"}}
    logged = {**sent, "input": {"to": "helper", "recipient": "helper"}}
    requests = [
        {"type": "api-request-blob", "hash": "a", "message": {"role": "assistant", "content": [sent]}},
        {"type": "api-request-shape", "shapeHash": "h1", "shape": {"tools": [{"name": "search"}]}},
        {"type": "api-request-shape", "shapeHash": "h2", "shape": {"tools": [{"name": "search"}, {"name": "found"}]}},
        {"type": "api-request", "id": "q1", "shapeHash": "h1"},
        {"type": "api-request", "id": "q2", "shapeHash": "h2", "keep": 1, "tail": ["a", "x"]},
    ]
    first = claude_reply("m1", logged, requestRef="q1", requestedModel="asked-for")
    run = run_of(requests + claude([START[0], first, START[2], claude_reply("m2", ANSWER, requestRef="q2")]))
    assert [[tool["name"] for tool in turn.tools] for turn in run.turns] == [["search"], ["search", "found"]]
    assert (json.loads(run.turns[0].calls[0].arguments), run.model) == ({"to": "helper"}, "asked-for")


def test_errors_and_broken_streams_are_no_turns(run_of):
    error = claude_reply("m2", "API Error", isApiErrorMessage=True)
    resume = claude_user("Your response above was cut off mid-stream.", isMeta=True)
    run = run_of(claude([*START, error, claude_reply("m3", "A head"), resume, claude_reply("m4", ANSWER)]))
    assert [turn.text for turn in run.turns] == ["", ANSWER]
    assert [text for role, text in histories(run)[-1] if role == "assistant"] == ["", "A head"]


@pytest.mark.parametrize(
    ("metadata", "kept"),
    [
        ({}, []),
        ({"preservedMessages": {"uuids": ["u1", "u2"]}}, ["assistant", "tool"]),
        ({"preservedSegment": {"headUuid": "u1", "tailUuid": "u2"}}, ["assistant", "tool"]),
    ],
)
def test_compaction_rebuilds_the_history(run_of, metadata, kept):
    boundary = {"type": "system", "subtype": "compact_boundary", "parentUuid": None, "compactMetadata": metadata}
    run = run_of(claude([*START, boundary, claude_user("So far", isCompactSummary=True), claude_reply("m2", ANSWER)]))
    summary, *rest = histories(run)[-1]
    assert (len(run.turns), summary, [role for role, _ in rest]) == (2, ("user", "So far"), kept)


def test_a_rewound_prompt_leaves_its_branch(run_of):
    lines = [claude_user(TASK), claude_reply("m1", "one"), claude_user("Oops"), claude_reply("m2", "left")]
    run = run_of(claude([*lines, claude_user("Better", parentUuid="u1"), claude_reply("m3", "two")]))
    assert [turn.text for turn in run.turns] == ["one", "two"]


def test_sub_agents_and_joined_sessions_are_runs_of_their_own(runs_of):
    main = claude_run()
    helper = claude([claude_user("Look."), claude_reply("m9", "Nothing.")], "h", isSidechain=True, agentId="a1")
    other = [{**line, "sessionId": "s2"} for line in claude_run("Other.")]
    runs = runs_of(main[:3] + helper + main[3:] + other)
    assert [(run.session, run.parent_session, run.turns[-1].text) for run in runs] == [
        ("s1", None, ANSWER),
        ("s1/a1", "s1", "Nothing."),
        ("s2", None, "Other."),
    ]


def test_a_garbled_record_is_no_turn(tmp_path):
    garbled = {"type": "assistant", "message": {"0": "e", "content": []}}
    (run,), report = read(write(tmp_path / "log.jsonl", claude([*START, garbled, claude_reply("m2", ANSWER)])))
    assert [turn.text for turn in run.turns] == ["", ANSWER]
    assert "log.jsonl:4: this record is garbled" in report.warnings[0]


DELEGATION = {"type": "tool_use", "id": "c1", "name": "Task", "input": {"prompt": "Look."}}


@pytest.mark.parametrize(
    ("parent", "child"), [("s1", "agent-a1"), ("s1", "s1/subagents/agent-a1"), ("renamed", "agent-a1")]
)
def test_a_sub_agent_without_a_prompt_gets_it_from_its_parent(tmp_path, parent, child):
    result = {**claude_result("c1"), "toolUseResult": {"agentId": "a1"}}
    write(tmp_path / f"{parent}.jsonl", claude([claude_user(TASK), claude_reply("m1", DELEGATION), result]))
    write(tmp_path / f"{child}.jsonl", claude([claude_reply("m9", "Nothing.")], "h", isSidechain=True, agentId="a1"))
    assert [histories(run) for run in read(tmp_path)[0] if run.parent_session] == [[[("user", "Look.")]]]


def _printed(*events):
    start = {"type": "system", "subtype": "init", "tools": []}
    return [{"session_id": "s1", "parent_tool_use_id": None, **event} for event in (start, *events, {"type": "result"})]


def test_printed_events_are_a_run_that_goes_by_its_session_id(run_of):
    started = {"type": "stream_event", "event": {"type": "message_start", "message": {"id": "m2"}}}
    delta = {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": 40}}
    last = [started, claude_reply("m2", ANSWER), {"type": "stream_event", "event": delta}]
    run = run_of(_printed(claude_reply("m1", "Building."), *START[1:], *last), "claude-code.txt")
    assert [(turn.text, len(turn.calls)) for turn in run.turns] == [("Building.", 1), (ANSWER, 0)]
    assert (run.key, run.turns[1].finish_reason, run.turns[1].usage) == ("s1", "length", Usage(30, 40, 20))


def test_a_printed_sub_agent_has_its_prompt_and_its_report(tmp_path):
    inner = [
        {**line, "parent_tool_use_id": "c1"} for line in (claude_reply("m8", claude_call("c2")), claude_result("c2"))
    ]
    report = {"agentId": "a1", "content": [{"type": "text", "text": "Nothing."}]}
    events = _printed(claude_reply("m1", DELEGATION), *inner, {**claude_result("c1"), "tool_use_result": report})
    (main, helper), loaded = read(write(tmp_path / "log.jsonl", events))
    assert (len(main.turns), helper.parent_session, histories(helper)[0]) == (1, "s1", [("user", "Look.")])
    assert [(turn.text, turn.rebuilt) for turn in helper.turns] == [("", True), ("Nothing.", True)]
    assert "may be missing from this output" in loaded.warnings[0]


def test_printed_events_give_way_to_the_session_file(tmp_path):
    write(tmp_path / "printed.jsonl", _printed(*START[1:]))
    session = write(tmp_path / "projects/s1.jsonl", claude_run())
    assert [run.source for run in read(tmp_path)[0]] == [str(session)]
