"""Rows of messages as other SDKs, request logs and published data sets write them."""

import json

import pytest
from log_samples import (
    ANSWER,
    PARSED,
    RAW,
    TASK,
    assistant,
    chat,
    claude_call,
    completion,
    histories,
    nemo_run,
    read,
    request_rows,
    sharegpt,
    user,
    write,
)
from support import serving

from replay_service.errors import UserError
from replay_service.trajectory import Opaque, Reasoning, Text, ToolCall, Usage

CALL = ToolCall("c1", "bash", '{"command":"make é"}')


def texts(runs):
    return [[turn.text for turn in run.turns] for run in runs]


@pytest.mark.parametrize(
    "block",
    [
        {"type": "tool-call", "toolCallId": "c1", "toolName": "bash", "input": PARSED},
        {"type": "tool-call", "toolCallId": "c1", "toolName": "bash", "args": PARSED},
        {"type": "tool_call", "id": "c1", "name": "bash", "args": PARSED},
        {"type": "toolCall", "id": "c1", "name": "bash", "arguments": PARSED},
        {"toolUse": {"toolUseId": "c1", "name": "bash", "input": PARSED}},
        {"functionCall": {"id": "c1", "name": "bash", "args": PARSED}},
        {**claude_call("c1"), "input": CALL.arguments, "text": None},
    ],
)
def test_calls_in_other_sdks_blocks(run_of, block):
    (turn,) = run_of([user(TASK), assistant([{"type": "reasoning", "text": "hm"}, {"text": "Go."}, block])]).turns
    assert (turn.parts, turn.finish_reason) == ((Reasoning("hm"), Text("Go."), CALL), "tool_calls")


def test_results_in_other_sdks_blocks(run_of):
    failed = {"type": "tool-result", "toolCallId": "c2", "output": {"type": "error-text", "value": "no rule"}}
    fine = {"type": "tool-result", "toolCallId": "c1", "output": {"type": "json", "value": [1]}}
    run = run_of([user(TASK), assistant("", "c1", "c2"), {"role": "tool", "content": [failed, fine]}])
    assert [(m.call_id, m.text, m.is_error) for m in run.trailing] == [("c2", "no rule", True), ("c1", "[1]", False)]


def test_what_is_not_understood_is_kept_and_reported_once(tmp_path):
    block = {"type": "click", "x": 1}
    row = {"messages": [user([{"type": "sound", "id": 1}]), assistant([block], toolInvocations=[{}])]}
    (run, _), report = read(write(tmp_path / "log", [row, row]))
    assert (run.turns[0].parts, run.turns[0].inputs[0].attachments[0].kind) == ((Opaque("chat", block),), "sound")
    assert ["'click'" in report.warnings[0], "'toolInvocations'" in report.warnings[1]] == [True] * len(report.warnings)


def test_an_unknown_block_with_text_is_reported(tmp_path):
    (run,), report = read(write(tmp_path / "log", [user(TASK), assistant([{"type": "act", "text": "Go.", "do": "x"}])]))
    assert (run.turns[0].text, "'act'" in report.warnings[0]) == ("Go.", True)


def test_a_tables_nulls_and_json_text(run_of):
    call = {"id": "c1", "name": "bash", "arguments": RAW, "function": None, "type": None}
    usage = {"prompt_tokens": "30", "completion_tokens": "7"}
    messages = [{**user(TASK), "tool_calls": None}, assistant(None, tool_calls=json.dumps([call]), usage=usage)]
    run = run_of({"trajectory": messages, "tools": '[{"name": "bash"}]', "response": None})
    (turn,) = run.turns
    assert (turn.calls[0].arguments, turn.tools[0]["name"], turn.usage) == (RAW, "bash", Usage(30, 7))


def test_a_request_logs_mixed_rows_join_into_their_runs(runs_of):
    one, other = chat("a"), chat("b")
    other[2] = {**other[2], "content": "another output"}
    (one_0, one_1), (other_0, other_1) = (request_rows(run) for run in (one, other))
    failed = {**one_1, "response": {"error": {"code": 500}}}
    new_task = request_rows([user("Other task"), *chat("c")[1:]])
    runs = runs_of([one_0, new_task[0], other_0, failed, one_1, other_1, new_task[1]])
    assert texts(runs) == [["Building.", "a"], ["Building.", "c"], ["Building.", "b"]]
    assert [histories(run)[1][2:] for run in runs] == [[("tool", "no rule")]] * 2 + [[("tool", "another output")]]
    assert all(run.linear and turn.usage for run in runs for turn in run.turns)


SEARCH = [
    {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "make"}},
    {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []},
]


@pytest.mark.parametrize("blocks", [SEARCH, [{"type": "container_upload", "file_id": "f1"}]])
def test_a_logged_messages_response_is_served_whole_over_messages(tmp_path, blocks):
    contents = [*blocks, {"type": "text", "text": "Found."}], [{"type": "text", "text": ANSWER}]
    histories = [user(TASK)], [user(TASK), assistant(contents[0]), user("And?")]
    rows = [
        {"request": {"model": "m", "messages": history}, "response": {"type": "message", "content": content}}
        for history, content in zip(histories, contents, strict=True)
    ]
    with serving(write(tmp_path / "log", rows), strict=True) as served:
        replies = [served.http.post("/v1/messages", json=row["request"]).json() for row in rows]
    assert [reply.get("content", reply) for reply in replies] == list(contents)


def test_hosted_tools_in_a_list_of_messages_are_anthropics(run_of):
    (turn,) = run_of([user(TASK), assistant(SEARCH)]).turns
    assert [(part.api, part.item) for part in turn.parts] == [("messages", block) for block in SEARCH]


def test_a_request_log_keeps_a_changed_system_prompt(run_of):
    first, second = request_rows(chat())
    run = run_of(
        [
            {"request": {**row, "system": day}, "response": row["response"]}
            for row, day in ((first, "Mon"), (second, "Tue"))
        ]
    )
    assert [history[0] for history in histories(run)] == [("system", "Mon"), ("system", "Tue")]


@pytest.mark.parametrize(
    "response",
    [
        {"type": "message", "content": [{"type": "text", "text": ANSWER}], "stop_reason": "max_tokens"},
        {"output": [assistant(ANSWER)], "status": "incomplete"},
        {"candidates": [{"content": {"parts": [{"text": ANSWER}]}, "finishReason": "MAX_TOKENS"}]},
        {**assistant(ANSWER), "finish_reason": "length"},
        json.dumps(completion(assistant(ANSWER), finish_reason="length")),
        {"status_code": 200, "body": completion(assistant(ANSWER), finish_reason="length")},
    ],
)
def test_a_response_of_any_api(run_of, response):
    (turn,) = run_of({"messages": [user(TASK)], "response": response}).turns
    assert (turn.text, turn.finish_reason) == (ANSWER, "length")


def test_a_response_that_is_text_or_unknown(tmp_path):
    rows = [{"messages": [user(TASK)], "response": response} for response in ('{"a": 1}', {"said": "x"})]
    runs, report = read(write(tmp_path / "log", rows))
    assert texts(runs) == [['{"a": 1}']]
    assert "log:2: `response` is in no known" in report.warnings[0]


def test_sharegpt_calls(run_of):
    calls = json.dumps([{"name": "bash", "arguments": PARSED}, {"name": "ls", "arguments": {}}])
    said = [("human", TASK), ("function_call", f"<think>hm</think>{calls}"), ("observation", "no rule")]
    run = run_of(sharegpt(*said, system="Be brief.", tools='[{"name": "bash"}]'))
    (turn,) = run.turns
    assert (turn.reasoning, [call.name for call in turn.calls], turn.rebuilt) == ("hm", ["bash", "ls"], True)
    assert (histories(run), run.trailing[0].call_id) == ([[("system", "Be brief."), ("user", TASK)]], turn.calls[0].id)


def test_sharegpt_calls_in_text_stay_text(tmp_path):
    said = [("human", TASK), ("gpt", "<tool_call>{}</tool_call>"), ("tool", "no rule"), ("function_call", "make(")]
    (run,), report = read(write(tmp_path / "log", sharegpt(*said)))
    assert (texts([run]), histories(run)[1][-1]) == ([[said[1][1], "make("]], ("user", "no rule"))
    assert len(report.warnings) == 2


def test_tau_bench_ids_rewards_and_errors(tmp_path):
    rows = [{"task_id": 0, "reward": 1, "traj": chat()}, {"task_id": 1, "traj": [], "info": {"error": "timeout"}}]
    (run,), report = read(write(tmp_path / "log", [rows]))
    assert (run.instance_id, run.reward, report.skipped[0][1]) == ("0", 1, "errored rollout: timeout")


@pytest.mark.parametrize("whole_response", [True, False])
def test_tau2_serves_only_the_agents_model(run_of, whole_response):
    raw = completion(assistant(None, "c1"))
    call = {"id": "c1", "name": "bash", "arguments": PARSED, "requestor": "assistant"}
    messages = [assistant("Hi!"), user(TASK), {**user(None), "tool_calls": [{**call, "requestor": "user"}]}]
    messages += [{"role": "tool", "id": "u1", "content": "phone is on", "requestor": "user"}]
    messages += [assistant(None, tool_calls=[call], raw_data=raw if whole_response else raw["choices"][0])]
    messages += [{"role": "tool", "id": "c1", "content": "no rule", "requestor": "assistant"}]
    simulation = {"task_id": "7", "termination_reason": "user_stop", "reward_info": {"reward": 0}, "messages": messages}
    run = run_of({"info": {"agent_info": {"llm": "m"}}, "simulations": [simulation]})
    assert histories(run) == [[("assistant", "Hi!"), ("user", TASK)]]
    assert (run.instance_id, run.model, run.reward, run.turns[0].calls[0].arguments) == ("7", "m", 0, RAW)
    assert run.trailing[0].call_id == "c1"


def test_nemo_gym_takes_no_unknown_role_for_a_system_message(runs_of):
    with pytest.raises(UserError, match="the role 'User'"):
        runs_of({**nemo_run(), "responses_create_params": {"input": [{"role": "User", "content": TASK}]}})


def test_nemo_gym_serves_no_input_and_gives_no_call_the_episodes_usage(runs_of):
    episode = nemo_run(usage={"input_tokens": 30, "output_tokens": 7}, status="incomplete")
    episode["responses_create_params"]["input"][:0] = [user("Example"), assistant("Example reply")]
    single = {**episode, "response": {**episode["response"], "output": [assistant(ANSWER)]}, "_ng_task_index": 0}
    many, one = runs_of([episode, single])
    assert [(t.text, t.finish_reason, t.usage) for t in many.turns] == [
        ("Building.", "tool_calls", None),
        (ANSWER, "length", None),
    ]
    assert (one.instance_id, one.turns[0].usage) == ("0", Usage(30, 7))
