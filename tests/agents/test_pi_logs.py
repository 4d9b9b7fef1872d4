"""pi's own logs, and benchmaker's store of them."""

import pytest
from log_samples import (
    ANSWER,
    RAW,
    TASK,
    benchmaker_turn,
    histories,
    pi_events,
    pi_messages,
    pi_reply,
    pi_result,
    pi_session,
    read,
    user,
    write,
)

from replay_service.catalog.neighbours import LoadedFiles
from replay_service.trajectory import Reasoning, Timing, Usage

MIRRORED = {**pi_reply("Sent."), "model": "delivery-mirror"}


def test_a_session_gives_usage_timing_and_status(run_of):
    run = run_of(pi_session(pi_messages()))
    first, last = run.turns
    assert (run.agent, run.model, run.session) == ("pi", "m", "s1")
    assert (first.usage, first.timing) == (Usage(30, 7, 15, 5), Timing(1.0, None, 2.0))
    assert (first.rebuilt, first.calls[0].arguments, last.rebuilt) == (True, '{"command":"make é"}', False)
    assert last.inputs[0].is_error


def test_a_clock_that_jumped_gives_no_duration(run_of):
    assert run_of(pi_session(pi_messages(at=9000))).turns[0].timing == Timing(9.0)


@pytest.mark.parametrize(("deltas", "verbatim"), [([RAW[:3], RAW[3:]], True), ([RAW[3:]], False), ([], False)])
def test_raw_arguments_are_used_only_when_whole(run_of, deltas, verbatim):
    turn = run_of(pi_events(pi_messages(), deltas)).turns[0]
    assert (turn.calls[0].arguments == RAW, turn.rebuilt) == (verbatim, not verbatim)


@pytest.mark.parametrize("log", [pi_session, pi_events])
@pytest.mark.parametrize(
    "lost",
    [pi_reply("x", "c9", stop="error"), pi_reply("x", "c9", stop="aborted"), pi_reply(""), MIRRORED],
)
def test_failed_and_dropped_replies_are_no_turns(run_of, log, lost):
    messages = pi_messages()
    run = run_of(log([*messages[:3], lost, messages[3], user("More?"), pi_reply("", stop="error")]))
    assert [turn.text for turn in run.turns] == ["Building.", ANSWER]
    assert len(histories(run)[-1]) == 3


def test_a_cut_reply_stays_cut(run_of):
    run = run_of(pi_session([user("a"), pi_reply("one", stop="length"), user("b"), pi_reply("two")]))
    assert [turn.finish_reason for turn in run.turns] == ["length", "stop"]


def test_only_the_last_branch_is_read(run_of):
    retry = {"type": "message", "parentId": "e2", "message": pi_reply("Second thought.")}
    run = run_of(pi_session([*pi_messages(), user("No."), pi_reply("Left behind."), retry]))
    assert [turn.text for turn in run.turns] == ["Building.", "Second thought."]


@pytest.mark.parametrize("log", [pi_session, pi_events])
def test_two_finished_replies_in_a_row_are_both_turns(tmp_path, log):
    (run,), report = read(write(tmp_path / "log.jsonl", log([user(TASK), pi_reply("One."), pi_reply("Two.")])))
    assert [turn.text for turn in run.turns] == ["One.", "Two."]
    assert "this reply follows another" in report.warnings[0]


@pytest.mark.parametrize(
    "taken_back",
    [
        [pi_reply("Hm."), {"type": "context_edit", "targetId": "e1", "replacement": None}],
        [pi_reply("Hm", stop="length"), {"type": "compaction", "summary": "So far", "firstKeptEntryId": "e0"}],
    ],
)
def test_a_reply_that_pi_took_back_is_no_turn(run_of, taken_back):
    assert [turn.text for turn in run_of(pi_session([user(TASK), *taken_back, pi_reply("Two.")])).turns] == ["Two."]


@pytest.mark.parametrize("log", [pi_session, pi_events])
@pytest.mark.parametrize(("lost", "turns"), [(2, 4), (3, 1), (4, 4), (5, 2)])
def test_a_removed_line_ends_the_run_only_if_it_was_a_reply(tmp_path, log, lost, turns):
    items = [*pi_messages()[:3], pi_reply("Again.", "c2"), pi_result("c2"), pi_reply(ANSWER), user("?"), pi_reply("!")]
    records = [r for r in log(items) if r["type"] == "message_start" or r.get("message") is not items[lost]]
    (run,), report = read(write(tmp_path / "log.jsonl", records))
    assert [turn.text for turn in run.turns] == ["Building.", "Again.", ANSWER, "!"][:turns]
    assert ("tool", "No result provided") not in histories(run)[-1]
    assert report.warnings


def test_an_unknown_block_is_reported(tmp_path):
    reply = {**pi_reply(""), "content": [{"type": "text", "text": "See."}, {"type": "chart"}]}
    (run,), report = read(write(tmp_path / "log.jsonl", pi_session([user(TASK), reply])))
    assert (run.turns[0].rebuilt, "unknown type 'chart'" in report.warnings[0]) == (True, True)


def test_logs_that_share_a_session_id_are_compared_in_one_pass(tmp_path, monkeypatch):
    for number in range(8):
        write(tmp_path / f"events{number}.jsonl", pi_events(pi_messages(at=1000 * number + 1000)))
        write(tmp_path / f"session{number}.jsonl", pi_session(pi_messages(at=1000 * number + 1000)))
    compared, runs_in = [], LoadedFiles.runs_in
    monkeypatch.setattr(LoadedFiles, "runs_in", lambda files, path: compared.append(path) or runs_in(files, path))
    runs, _ = read(tmp_path)
    assert [run.source for run in runs] == [str(tmp_path / f"events{number}.jsonl") for number in range(8)]
    assert len(compared) == 16


def _compacted(compaction):
    messages = pi_messages()
    return [*messages[:2], pi_result("c1", "x" * 90_000), compaction, messages[3]]


@pytest.mark.parametrize(
    "records",
    [
        pi_session(_compacted({"type": "compaction", "summary": "So far", "firstKeptEntryId": "e1"})),
        pi_events(_compacted({"type": "compaction_end", "result": {"summary": "So far", "firstKeptEntryId": "?"}})),
        [{"type": "session", "id": "v1"}]
        + [
            {"type": "message", "message": item} if "role" in item else item
            for item in _compacted({"type": "compaction", "summary": "So far", "firstKeptEntryIndex": 2})
        ],
    ],
    ids=["version 3", "events", "version 1"],
)
def test_compaction_rebuilds_the_history(run_of, records):
    run = run_of(records)
    summary, *kept = histories(run)[-1]
    assert summary[1].endswith("<summary>\nSo far\n</summary>")
    assert [role for role, _ in kept] == ["assistant", "tool"]
    assert (len(run.turns), run.linear) == (2, False)


def test_other_entries_reach_the_history_as_pi_sends_them(run_of):
    system = {"role": "system", "content": "", "sections": {"a": "Be brief.", "b": "Be right."}}
    shell = {"role": "bashExecution", "command": "ls", "output": "", "exitCode": 1}
    edit = {"type": "context_edit", "targetId": "e1", "replacement": {"content": "edited"}}
    items = [{**system, "toolsAdded": [{"name": "bash"}]}, user(TASK), pi_reply("Both.", "c1", "c2")]
    items += [pi_result("c1", ""), shell, {**shell, "excludeFromContext": True}, edit, pi_reply(ANSWER)]
    run = run_of(pi_session(items))
    assert [text for _, text in histories(run)[-1]] == [
        "Be brief.\n\nBe right.",
        "edited",
        "Both.",
        "(no tool output)",
        "No result provided",
        "Ran `ls`\n(no output)\n\nCommand exited with code 1",
    ]
    assert [turn.tools and turn.tools[0]["name"] for turn in run.turns] == ["bash", None]


@pytest.mark.parametrize(
    ("logged", "signature"), [("reasoning_content", None), ("c2ln", "c2ln"), ('{"encrypted_content": "e"}', "e")]
)
def test_signatures(run_of, logged, signature):
    reply = {**pi_reply(""), "content": [{"type": "thinking", "thinking": "hm", "thinkingSignature": logged}]}
    assert run_of(pi_session([user(TASK), reply])).turns[0].parts == (Reasoning("hm", signature),)


def test_a_responses_call_id_loses_its_item_id(run_of):
    reply = {**pi_reply("x", "c1|fc_1"), "api": "openai-responses"}
    run = run_of(pi_session([user(TASK), reply, pi_result("c1|fc_1")]))
    assert run.turns[0].calls[0].id == run.trailing[0].call_id == "c1"


def test_joined_logs_are_separate_runs(runs_of):
    runs = runs_of(pi_events(pi_messages("one")) + pi_session(pi_messages("two")))
    assert [run.turns[-1].text for run in runs] == ["one", "two"]


def test_benchmaker_skips_text_in_mid_run_only_if_the_run_calls_tools(runs_of):
    texts = [benchmaker_turn(text) for text in "abc"]
    acting = [texts[0], benchmaker_turn("call", "c1"), *texts[1:]]
    runs = runs_of([{"key": "k", "turns": texts}, {"key": "k", "turns": acting}])
    assert [[turn.text for turn in run.turns] for run in runs] == [["a", "b", "c"], ["call", "c"]]


def test_benchmaker_keeps_length_cache_raw_arguments_and_status(run_of):
    calls = [{"id": "c1", "name": "bash", "arguments": RAW}, {"id": "c2", "name": "bash", "arguments": "{}"}]
    usage = {"prompt_tokens": 10, "completion_tokens": 7, "cache_read": 15, "cache_write": 5}
    first = {"tool_calls": calls, "usage": usage, "tool_results": [{"status": 3}, {"status": None}]}
    first, last = run_of({"key": "k", "turns": [first, benchmaker_turn("cut", finish_reason="length")]}).turns
    assert (first.usage, first.calls[0].arguments, first.rebuilt) == (Usage(30, 7, 15, 5), RAW, False)
    assert (last.finish_reason, [result.exit_code for result in last.inputs]) == ("length", [3, None])
