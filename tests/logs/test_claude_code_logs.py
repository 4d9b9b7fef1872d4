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
    user,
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
