"""The logs that are lists of chat messages: plain rows, mini-swe-agent, SWE-agent, OpenHands and verifiers."""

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
    jsonl,
    mini,
    openhands,
    openhands_call,
    openhands_say,
    read,
    samples,
    swe_agent,
    trace,
    user,
    write,
)
from msgspec.structs import replace

from replay_service.errors import UserError
from replay_service.trajectory import Reasoning, Text, Timing, Usage


def test_a_fixture_written_by_hand(run_of):
    calls = [{"name": "bash", "arguments": PARSED}, {"function": {"name": "ls"}}]
    messages = [user(TASK), {"role": "assistant", "tool_calls": calls}]
    messages += [{"role": "tool", "content": "one"}, {"role": "tool", "content": "two"}]
    messages += [assistant("cut", finish_reason="length", usage={"prompt_tokens": 3, "completion_tokens": 1})]
    tools = [{"type": "function", "function": {"name": "bash"}}]
    run = run_of({"instance_id": 7, "model": "m", "reward": 1, "tools": tools, "messages": messages})
    first, last = run.turns
    assert (run.instance_id, run.model, run.reward, first.tools[0]["name"]) == ("7", "m", 1.0, "bash")
    assert [(call.id, call.arguments) for call in first.calls] == [
        ("call_0_0", '{"command":"make é"}'),
        ("call_0_1", "{}"),
    ]
    assert [result.call_id for result in last.inputs] == ["call_0_0", "call_0_1"]
    assert (first.rebuilt, last.rebuilt, last.finish_reason, last.usage) == (True, False, "length", Usage(3, 1))


def test_misnamed_arguments_are_not_served_as_none(runs_of):
    with pytest.raises(UserError, match="has `args` but no `arguments`"):
        runs_of([user(TASK), assistant("", tool_calls=[{"name": "bash", "args": PARSED}])])


@pytest.mark.parametrize("records", [[chat("a"), chat("b")], [[chat("a"), chat("b")]]], ids=["lines", "array"])
def test_each_bare_list_is_a_run(runs_of, records):
    assert [[turn.text for turn in run.turns] for run in runs_of(records)] == [["Building.", "a"], ["Building.", "b"]]


def test_messages_as_json_text(run_of):
    assert run_of({"messages": json.dumps(chat())}).turns[-1].text == ANSWER


def test_anthropic_blocks_keep_their_calls(run_of):
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "no rule", "is_error": True}
    run = run_of([user(TASK), assistant([claude_call("c1")]), user([result])])
    assert (run.turns[0].calls[0].id, run.trailing[0].call_id, run.trailing[0].is_error) == ("c1", "c1", True)


def test_a_request_log_prefers_the_raw_response(run_of):
    raw = {**completion(assistant("<function=bash>")), "usage": None}
    row = {"messages": [user(TASK)], "response": completion(assistant("", "c1")), "raw_response": raw}
    (turn,) = run_of({**row, "latency_sec": 2}).turns
    assert (turn.parts, turn.usage, turn.timing.duration) == ((Text("<function=bash>"),), Usage(30, 7, 20), 2)


def test_mini_v1_has_reasoning_in_the_response_and_status_in_text(run_of):
    response = completion(assistant("```bash\nmake\n```", reasoning="hm"), finish_reason="length")
    reply = assistant("```bash\nmake\n```", extra={"response": response})
    messages = [user(TASK), reply, user("<returncode>2</returncode>")]
    for records in (mini(messages), [messages]):
        run = run_of(records)
        (turn,) = run.turns
        assert (turn.reasoning, turn.finish_reason, turn.usage, turn.tools) == ("hm", "length", Usage(30, 7, 20), ())
        assert (run.agent, run.model, run.trailing[0].exit_code) == ("mini-swe-agent", "m", 2)


def test_mini_v2_gives_status_timing_and_signatures(run_of):
    messages = chat()
    messages[2]["extra"] = {"returncode": 2, "timestamp": 10}
    thinking = {"type": "thinking", "thinking": "hm", "signature": "s"}
    messages[3] |= {"extra": {"timestamp": 12.5}, "reasoning_content": "hm", "thinking_blocks": [thinking]}
    run = run_of({**mini([*messages, {"role": "exit", "content": "diff"}]), "instance_id": "i"})
    first, last = run.turns
    assert (run.instance_id, run.trailing, first.calls[0].arguments, first.rebuilt) == ("i", (), RAW, False)
    assert (last.inputs[0].exit_code, last.timing) == (2, Timing(10, None, 2.5))
    assert last.parts == (Reasoning("hm", "s"), Text(ANSWER))


@pytest.mark.parametrize("stored", [True, False])
def test_mini_v2_keeps_a_discarded_reply_out_of_the_history(run_of, stored):
    extra = {"interrupt_type": "FormatError", "response": completion(assistant("Hm.")) if stored else None}
    run = run_of(mini([user(TASK), {**user("Call a tool."), "extra": extra}, assistant("Building.", "c1")]))
    assert [turn.text for turn in run.turns] == ["Hm."] * stored + ["Building."]
    assert histories(run)[-1] == [("user", TASK), ("user", "Call a tool.")]


def test_mini_on_the_responses_api(run_of):
    call = {"type": "function_call", "call_id": "c1", "name": "bash", "arguments": RAW}
    result = {"type": "function_call_output", "call_id": "c1", "output": "no rule", "extra": {"returncode": 2}}
    run = run_of(mini([user(TASK), {"object": "response", "output": [call]}, result]))
    assert (run.turns[0].calls[0].arguments, run.trailing[0].exit_code) == (RAW, 2)


def test_swe_agent_serves_no_demonstration_and_no_exit_note(run_of):
    demonstration = [{**message, "is_demo": True} for message in (user("Example"), assistant("Example reply"))]
    result = {"role": "tool", "content": "no rule", "tool_call_ids": ["c2"]}
    history = [*demonstration, user(TASK), assistant("Go.", "c1", "c2"), result, assistant("Exit due to cost limit")]
    config = json.dumps({"agent": {"model": {"name": "m"}}})
    run = run_of(swe_agent(history, replay_config=config), "org__lib-1.2.traj")
    assert (run.instance_id, run.model, run.trailing[0].call_id) == ("org__lib-1.2", "m", "c2")
    assert histories(run) == [[("user", "Example"), ("assistant", "Example reply"), ("user", TASK)]]


@pytest.mark.parametrize(("status", "restored"), [("submitted", True), ("submitted (exit_cost)", False)])
def test_swe_agent_restores_a_submit_that_the_model_made(run_of, status, restored):
    steps = [{"action": "make"}, {"action": "submit", "response": "Done."}]
    last = run_of(swe_agent(chat()[:3], trajectory=steps, info={"exit_status": status})).turns[-1]
    assert (last.calls[0].name, last.rebuilt) == (("submit", True) if restored else ("bash", False))


def test_swe_agent_attempts_are_separate_runs(runs_of):
    runs = runs_of({"attempts": [swe_agent(chat("a")), swe_agent(chat("b"))]})
    assert [run.turns[-1].text for run in runs] == ["a", "b"]


def test_openhands_counts_a_repeated_response_once(run_of):
    both, again = completion(assistant("Both.", "c1", "c2")), completion(assistant("Again.", "toolu_02"))
    calls = [*openhands_call(both, "c1"), *openhands_call(both, "c2"), *openhands_call(again, "toolu_02")]
    metrics = {"response_latencies": [{"response_id": "r1", "latency": 2}]}
    row = {"instance_id": "i", "metrics": metrics, "error": "too many steps", "report": {"resolved": True}}
    run = run_of({**row, "history": [openhands_say("user", TASK), *calls]})
    first, last = run.turns
    assert (run.instance_id, run.reward, first.timing.duration, first.usage) == ("i", 1, 2, Usage(30, 7, 20))
    assert [(result.call_id, result.exit_code) for result in last.inputs] == [("c1", 2), ("c2", 2)]
    assert (first.rebuilt, last.rebuilt) == (False, True)


def test_openhands_condensation(run_of):
    arguments = {"forgotten_events_start_id": 2, "forgotten_events_end_id": 3, "summary": "So far"}
    events = openhands()
    events.insert(3, {"id": 9, "source": "agent", "action": "condensation", "args": arguments})
    assert histories(run_of(events))[-1] == [("user", TASK), ("user", "So far")]


def test_openhands_without_the_replies_or_the_task_is_not_served(runs_of):
    with pytest.raises(UserError, match="does not hold the model's reply"):
        runs_of([openhands_say("user", TASK), {"source": "agent", "action": "run", "args": {}}])
    with pytest.raises(UserError, match="no model reply"):
        runs_of(openhands()[1])


NESTED = {"id": "c1", "function": {"name": "bash", "arguments": RAW}}


@pytest.mark.parametrize("call", [NESTED, json.dumps(NESTED), json.dumps({"id": "c1", **NESTED["function"]})])
def test_verifiers_v0(run_of, call):
    row = {"example_id": 0.0, "reward": 0.5, "token_usage": {"input_tokens": 30.0, "output_tokens": 7.0}}
    row |= {"prompt": [user("Example"), assistant("Example reply"), user(TASK)]}
    row |= {"completion": [assistant("", tool_calls=[call])], "timing": {"model": {"spans": [{"start": 1, "end": 3}]}}}
    run = run_of(row)
    (turn,) = run.turns
    assert (run.instance_id, run.reward, turn.calls[0].arguments) == ("0", 0.5, RAW)
    assert (turn.usage, turn.timing) == (Usage(30, 7), Timing(1, None, 2))


def test_verifiers_errored_and_empty_rollouts_are_skipped(tmp_path):
    good = {"prompt": TASK, "completion": ANSWER, "reward": 0}
    failed = trace(chat(), errors=[{"type": "ProviderError"}])
    rows = [good, {**good, "completion": []}, {**good, "error": {"error": "ModelError"}}, failed]
    path = write(tmp_path / "log", [*rows, {"task": {}, "ok": False, "traces": [{**failed, "ok": False}]}])
    runs, report = read(path)
    assert [histories(run) for run in runs] == [[[("user", TASK)]]]
    assert [reason for _, reason in report.skipped] == [
        "no model reply",
        "errored rollout: ModelError",
        *["errored rollout: ProviderError"] * 2,
    ]
    assert len(read(path, include_errored=True)[0]) == 4


def test_verifiers_v1_layouts_agree(runs_of):
    detail = {"finish_reason": "length", "usage": {"prompt_tokens": 10, "cached_input_tokens": 20}}
    old = trace(chat(), rewards={"a": 0.5})
    old["nodes"][3] |= detail
    calls = [{"error": {"type": "ProviderError"}}, {"node": 3, **detail}]
    new = trace(chat(), calls=calls, ok=True, task={"data": {"idx": 0}}, rewards={"a": {"score": 1, "weight": 0.5}})
    first, second = runs_of([old, {"task": {}, "ok": True, "traces": [new]}])
    assert (first.rewards, second.rewards) == ({"a": 0.5}, {"a": 1})
    assert first == replace(second, rewards=first.rewards)
    assert (first.instance_id, first.reward) == ("0", 0.5)
    assert (first.turns[1].finish_reason, first.turns[1].usage) == ("length", Usage(30, 0, 20))


def test_verifiers_v1_summary_is_a_side_call(run_of):
    messages = [*chat()[:3], user("Sum up."), assistant("So far"), user("Earlier: So far"), assistant(ANSWER)]
    run = run_of(trace(messages, [None, 0, 1, 2, 3, None, 5]))
    assert [turn.side for turn in run.turns] == [False, True, False]
    assert histories(run)[-1] == [("user", "Earlier: So far")]


def test_verifiers_v1_helper_is_a_run_of_its_own(runs_of):
    messages = [*chat()[:2], user("Look around."), assistant("Nothing."), *chat()[2:]]
    main, helper = runs_of(trace(messages, [None, 0, None, 2, 1, 4]))
    assert ([turn.text for turn in main.turns], main.linear) == (["Building.", ANSWER], True)
    assert (helper.turns[0].text, helper.parent_session) == ("Nothing.", main.session)


def test_verifiers_v1_loop_of_parents_is_an_error(runs_of):
    with pytest.raises(UserError, match="no earlier node"):
        runs_of(trace(chat(), [3, 0, 1, 2]))


@pytest.mark.parametrize("sample", ["mini", "verifiers-v0", "verifiers-trace", "openhands"])
def test_a_reply_field_that_is_not_understood_is_reported(tmp_path, sample):
    text = jsonl(samples()[sample][1]).replace('"content": "Building."', '"content": "Building.", "tool_uses": [1]')
    (tmp_path / "log").write_text(text, encoding="utf-8")
    assert "'tool_uses' is not understood" in read(tmp_path)[1].warnings[0]
