"""The sessions of the OpenHands SDK, Gemini CLI and Qwen Code."""

import pytest
from log_samples import (
    ANSWER,
    GEMINI_CALL,
    GEMINI_HEADER,
    GEMINI_RESULT,
    TASK,
    claude,
    gemini_messages,
    gemini_say,
    histories,
    qwen_lines,
    qwen_say,
    read,
    sdk_call,
    sdk_event,
    sdk_result,
    sdk_run,
    sdk_say,
    with_ids,
    write,
)

from replay_service.agents import profile_named
from replay_service.errors import UserError
from replay_service.trajectory import Message, Usage

WHOLE_HISTORY = [("user", TASK), ("assistant", "Building."), ("tool", "no rule")]


def texts(run):
    return [turn.text for turn in run.turns]


@pytest.fixture
def conversation(tmp_path):
    usage = {"response_id": "r1", "prompt_tokens": 30, "completion_tokens": 7}
    metrics = {"token_usages": [usage], "response_latencies": [{"response_id": "r1", "latency": 2}]}
    state = {"agent": {"llm": {"model": "m"}}, "persistence_dir": "p", "stats": {"usage_to_metrics": {"a": metrics}}}
    write(tmp_path / "base_state.json", state)
    for number, event in enumerate(sdk_run()):
        write(tmp_path / f"events/event-{number:05}-x.json", event)
    return tmp_path


@pytest.mark.parametrize("named", [".", "base_state.json", "events"])
def test_openhands_folder_loads_once(conversation, named):
    (run,), report = read(conversation / named)
    assert (texts(run), histories(run)[1], report.warnings) == (["Building.", ANSWER], WHOLE_HISTORY, [])
    assert (run.model, run.turns[0].usage, run.turns[0].timing.duration) == ("m", Usage(30, 7), 2)


def test_openhands_may_lose_only_its_last_event(conversation):
    (conversation / "events/event-00003-x.json").write_text('{"kind": "Mess')
    (run,), report = read(conversation)
    assert (texts(run), "torn" in report.warnings[0]) == (["Building."], True)
    (conversation / "events/event-00001-x.json").unlink()
    with pytest.raises(UserError, match="event 1 is missing"):
        read(conversation)


def test_openhands_parallel_calls_and_a_summary(run_of):
    summary = sdk_event("Condensation", "environment", forgotten_event_ids=["e1", "e2", "e3", "e4"])
    events = [sdk_say("user", TASK), sdk_call("c1", "Both."), sdk_call("c2"), sdk_result("c1")]
    events += [sdk_result("c2", metadata={"exit_code": 2}), {**summary, "summary": " So far", "summary_offset": 1}]
    run = run_of(with_ids([*events, sdk_say("assistant", ANSWER)]))
    assert [(len(turn.calls), turn.side) for turn in run.turns] == [(2, False), (0, True), (0, False)]
    ((_, prompt),), after = histories(run)[1:]
    assert (prompt.count("<EVENT>"), "Thought: Both." in prompt, "exit code 2]" in prompt) == (4, True, True)
    assert after == [("user", TASK + " So far")]


def test_openhands_serves_the_last_branch_and_reports_unknown_events(tmp_path):
    events = [*sdk_run("undone"), {**sdk_say("assistant", ANSWER), "parent_id": "e2"}, sdk_event("DreamEvent")]
    (run,), report = read(write(tmp_path / "log", with_ids(events)))
    assert (texts(run), "'DreamEvent'" in report.warnings[0]) == (["Building.", ANSWER], True)


def test_openhands_rows_after_one_that_failed_to_start(run_of):
    rows = [{"instance_id": "a", "history": history, "test_result": {}} for history in ([], sdk_run())]
    assert texts(run_of(rows)) == ["Building.", ANSWER]


def test_gemini_takes_a_messages_last_form(run_of):
    task, reply, result, answer = gemini_messages()
    reply |= {"tokens": {"input": 30, "output": 5, "thoughts": 2}, "thoughts": [{"description": "hm"}]}
    run = run_of([GEMINI_HEADER, task, {**reply, "toolCalls": None}, {"$set": {}}, reply, result, answer])
    first = run.turns[0]
    assert (first.reasoning, first.calls[0].name, first.usage) == ("hm", "bash", Usage(30, 7, 0, 0, 2))
    assert (histories(run)[1], run.linear) == (WHOLE_HISTORY, True)


def test_gemini_older_document_has_results_in_the_calls(run_of):
    task, reply, result, answer = gemini_messages()
    notice = gemini_say("info", "Update available", id="n")
    run = run_of(
        {**GEMINI_HEADER, "messages": [task, notice, reply, {**result, "content": "[Function Response: bash]"}, answer]}
    )
    assert histories(run)[1] == WHOLE_HISTORY


def test_gemini_older_document_files_two_replies_as_one(run_of):
    task, reply, *_ = gemini_messages()
    ids = ["bash-1700000000000-a", "bash-1700000000001-b", "bash-1700000005000-c"]
    calls = [{**GEMINI_CALL, "id": id_, "timestamp": 1700000001} for id_ in ids]
    run = run_of({**GEMINI_HEADER, "messages": [task, {**reply, "toolCalls": calls}]})
    assert [(turn.text, len(turn.calls)) for turn in run.turns] == [("Building.", 2), ("", 1)]


def test_gemini_serves_nothing_that_was_rewound(run_of):
    again = gemini_say("gemini", ANSWER, id="again")
    assert texts(run_of([GEMINI_HEADER, *gemini_messages("undone"), {"$rewindTo": "e3"}, again])) == [
        "Building.",
        ANSWER,
    ]


@pytest.mark.parametrize("as_patch", [True, False])
def test_gemini_compression_keeps_earlier_replies_and_serves_no_made_up_one(run_of, as_patch):
    *before, answer = gemini_messages()
    summary = [gemini_say("user", [{"text": "So far"}], id="s"), gemini_say("gemini", [{"text": "Got it."}], id="t")]
    changes = (
        [*summary, {"$patch": {"removeIds": ["e0", "e1", "e2"]}}] if as_patch else [{"$set": {"messages": summary}}]
    )
    run = run_of([GEMINI_HEADER, *before, *changes, answer])
    assert (texts(run), histories(run)[1]) == (["Building.", ANSWER], [("user", "So far"), ("assistant", "Got it.")])


def test_qwen_restores_its_opening_and_serves_nothing_that_was_rewound(run_of):
    rewind = {"type": "system", "subtype": "rewind", "parentUuid": "u2"}
    run = run_of(
        claude([*qwen_lines("undone"), rewind, qwen_say("assistant"), qwen_say("assistant", ANSWER)], version="0.15.10")
    )
    assert (run.agent, texts(run), histories(run)[1][2:]) == ("qwen-code", ["Building.", ANSWER], WHOLE_HISTORY)
    assert [role for role, _ in histories(run)[0]] == ["user", "assistant", "user"]


@pytest.mark.parametrize("agent", ["gemini", "qwen"])
def test_no_later_reply_stands_in_for_a_lost_one(tmp_path, agent):
    task, reply, result, answer = gemini_messages() if agent == "gemini" else qwen_lines()
    if agent == "gemini":  # the line that added its calls is lost
        lines = [
            GEMINI_HEADER,
            task,
            reply,
            result,
            {**reply, "id": "r", "toolCalls": None},
            {**result, "id": "s"},
            answer,
        ]
        lines[-2]["content"] = [{"functionResponse": {"id": "c2", "name": "bash", "response": {}}}]
    else:
        lines = claude(
            [task, reply, result, qwen_say("tool_result", {"functionResponse": {"id": "c2", "name": "bash"}}), answer]
        )
    (run,), report = read(write(tmp_path / "log", lines))
    assert (texts(run), "ends before that reply" in report.warnings[0]) == (["Building."], True)


def test_qwen_compression(run_of):
    *before, answer = qwen_lines()
    compression = {"type": "system", "systemPayload": {"compressedHistory": [qwen_say("user", "So far")["message"]]}}
    assert histories(run_of(claude([*before, compression, answer], version="0.24.4"))) == [
        [("user", TASK)],
        [("user", "So far")],
    ]


def test_qwen_sub_agents_reply_is_one_turn(run_of):
    lines = [qwen_say("user", TASK), qwen_say("assistant", "Go."), qwen_say("assistant", {"functionCall": GEMINI_CALL})]
    run = run_of(claude([*lines, qwen_say("tool_result", GEMINI_RESULT)], isSidechain=True, agentId="a"))
    assert (texts(run), len(run.turns[0].calls), run.parent_session) == (["Go."], 1, "s1")


def test_qwens_context_is_no_prompt_but_words_after_it_are():
    context = "This is the Qwen Code. We are setting up the context for our chat.\nToday's date is X\n\n/a/\n└───b.py"
    assert profile_named("qwen-code").prompts_in([Message("user", f"{context}\n{TASK}")]) == [TASK]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("\nProcess Group PGID: 1\n</untrusted_context>", "exit 0"),
        ("\nExit Code: 2\nProcess Group PGID: 1", "exit 2"),
        ("\nExit Code: 2\nSignal: 0\nProcess Group PGID: 1", "exit 2"),
        ("\nExit Code: (none)\nSignal: 9\nProcess Group PGID: 1", "error"),
        ("\nExit Code: 2\nand more output", "None"),
    ],
)
def test_gemini_shell_status(ending, status):
    result = Message("tool", f"Output: x{ending}")
    assert str(profile_named("gemini-cli").status_of(result, "run_shell_command")) == status
