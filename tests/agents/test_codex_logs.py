import pytest
from log_samples import (
    ANSWER,
    RAW,
    TASK,
    codex_event,
    codex_item,
    codex_say,
    codex_start,
    histories,
    read,
    write,
)

from replay_service.trajectory import Opaque, Reasoning, ToolCall, Usage

SUMMARY = "Another language model started this; its notes:\nSo far"
LAST = codex_say("assistant", ANSWER)


def _count(last, total):
    usage = {"input_tokens": 30, "cached_input_tokens": 20, "output_tokens": last}
    return codex_event("token_count", info={"last_token_usage": usage, "total_token_usage": {"output_tokens": total}})


@pytest.mark.parametrize("position", [3, 5, 7], ids=["before the items", "after them", "after the results"])
def test_usage_is_each_call_s_own(run_of, position):
    lines = codex_start()
    lines.insert(position, _count(7, 7))
    run = run_of([*lines, _count(7, 7), codex_event("agent_message", message=ANSWER), LAST, _count(2, 9)])
    first, last = run.turns
    assert (first.usage, last.usage) == (Usage(30, 7, 20), Usage(30, 2, 20))
    assert (run.agent, run.model, first.calls[0].arguments, first.rebuilt) == ("codex", "m", RAW, False)
    assert (last.text, last.inputs[0].exit_code) == (ANSWER, 2)


def test_reasoning_free_text_calls_and_hosted_tools(run_of):
    reasoning = codex_item("reasoning", summary=[], encrypted_content="e")
    patch = codex_item("custom_tool_call", call_id="c2", name="patch", input="*** x")
    last = run_of([*codex_start(), reasoning, codex_item("web_search_call"), patch]).turns[-1]
    hosted = Opaque("responses", {"type": "web_search_call"}, optional=True)
    assert (last.parts, last.rebuilt) == ((Reasoning("", "e"), hosted, ToolCall("c2", "patch", "*** x", True)), False)


@pytest.mark.parametrize(
    ("logged", "rebuilt"),
    [
        ([codex_say("assistant", "So far", compaction_output=True)], False),
        ([codex_say("assistant", "So far")], False),
        ([], True),
    ],
)
@pytest.mark.parametrize("replacement", [None, [codex_say("user", text)["payload"] for text in (TASK, SUMMARY)]])
def test_compaction_is_a_side_call_and_a_new_history(run_of, logged, rebuilt, replacement):
    compacted = {"type": "compacted", "payload": {"message": SUMMARY, "replacement_history": replacement}}
    run = run_of([*codex_start(), *logged, compacted, LAST])
    _, summary, _ = run.turns
    assert (summary.side, summary.text, summary.rebuilt) == (True, "So far", rebuilt)
    assert histories(run)[1:] == [
        [("user", TASK), ("assistant", "Building."), ("tool", "no rule")],
        [("user", TASK), ("user", SUMMARY)],
    ]


def test_broken_and_aborted_streams_are_no_turns(run_of):
    cut = codex_say("assistant", "A head", sampled_through_sequence=4)
    retry = codex_say("assistant", ANSWER, sampled_through_sequence=5)
    aborted = [codex_say("user", "More?"), codex_say("assistant", "Well"), codex_event("turn_aborted")]
    run = run_of([*codex_start(), cut, retry, *aborted])
    assert [turn.text for turn in run.turns] == ["Building.", ANSWER]
    assert histories(run)[-1][-1] == ("assistant", "A head")


def test_a_forked_sub_agent_serves_only_its_own_replies(run_of):
    source = {"subagent": {"thread_spawn": {"parent_thread_id": "s1"}}}
    header = codex_start(id="s2", source=source, forked_from_id="s1", subagent_history_start_ordinal=8)[0]
    lines = [header, *codex_start(), codex_say("user", "Look."), LAST]
    run = run_of([{**line, "ordinal": ordinal} for ordinal, line in enumerate(lines)])
    assert (run.session, run.parent_session, [turn.text for turn in run.turns]) == ("s2", "s1", [ANSWER])
    assert len(histories(run)[0]) == 4


def test_joined_rollouts_are_separate_runs(runs_of):
    assert [run.session for run in runs_of(codex_start() + codex_start(id="s2"))] == ["s1", "s2"]


def _exchange(prompt, reply, total):
    context = codex_say("user", f"<environment_context>{prompt}</environment_context>")
    said = [codex_say("user", prompt), codex_event("agent_message", message=reply), codex_say("assistant", reply)]
    return [codex_event("task_started"), context, *said, _count(1, total), codex_event("task_complete")]


@pytest.mark.parametrize(("undone", "kept"), [(0, "abc"), (1, "ab"), (2, "a"), (9, "")])
def test_a_rollback_undoes_prompts_with_their_context_and_replies(run_of, undone, kept):
    lines = [line for total, name in enumerate("abc", 1) for line in _exchange(name, name.upper(), total)]
    lines += [codex_event("thread_rolled_back", num_turns=undone), *_exchange("d", "D", 4)]
    run = run_of([codex_start()[0], *lines])
    assert "".join(turn.text for turn in run.turns) == f"{kept.upper()}D"
    assert len(histories(run)[-1]) == (3 * len(kept) + 2 if kept else 3)
    assert {turn.finish_reason for turn in run.turns} == {"stop"}


def test_a_reply_that_the_next_follows_unasked_was_a_pause(run_of):
    run = run_of([*codex_start(), _count(1, 1), codex_say("assistant", "Wait."), _count(1, 2), LAST, _count(1, 3)])
    assert [turn.finish_reason for turn in run.turns] == ["tool_calls", "pause", "stop"]


def test_a_remote_compaction_is_a_side_call_with_the_provider_s_item(run_of):
    item = {"type": "compaction", "encrypted_content": "e"}
    logged = {**item, "internal_chat_message_metadata_passthrough": {"turn_id": "t"}}
    history = [codex_say("user", TASK)["payload"], logged]
    run = run_of([*codex_start(), {"type": "compacted", "payload": {"replacement_history": history}}, LAST])
    assert [(turn.side, turn.parts) for turn in run.turns][1] == (True, (Opaque("responses", item),))


def test_tools_and_instructions_are_read_as_they_were_sent(run_of):
    instructions = {"text": "Be brief.\n## Planning\nPlan.\n### Examples\nOne.\n## Style\nPlain."}
    header, *lines = codex_start(base_instructions=instructions)
    tools = codex_item("additional_tools", role="developer", tools=[{"type": "custom", "name": "exec"}])
    run = run_of([header, tools, codex_item("ghost_snapshot"), *lines, LAST])
    assert histories(run)[0] == [("system", "Be brief.\n"), ("system", "## Style\nPlain."), ("user", TASK)]
    assert [turn.tools and turn.tools[0]["name"] for turn in run.turns] == ["exec", None]


def test_an_unknown_item_is_reported(tmp_path):
    _, report = read(write(tmp_path / "log.jsonl", [*codex_start(), codex_item("hologram"), LAST]))
    assert "unknown type 'hologram'" in report.warnings[0]


def test_the_first_releases_bare_items_are_read(run_of):
    items = [line["payload"] for line in [*codex_start(), LAST] if line["type"] == "response_item"]
    run = run_of([{"id": "s1", "timestamp": "2025-08-01T00:00:00Z"}, {"record_type": "state"}, *items])
    assert (run.session, [turn.text for turn in run.turns]) == ("s1", ["Building.", ANSWER])
