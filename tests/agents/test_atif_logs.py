"""Harbor's ATIF files, and terminus-2's among them."""

import json

import pytest
from log_samples import ANSWER, PARSED, TASK, atif, atif_run, atif_step, histories, read, write

from replay_service.trajectory import Usage

MAKE = ("call_0_1", "bash_command", {"keystrokes": "make <a\n", "duration": 0.5})
PROSE = atif_step("Analysis: It fails.\nTwice.\nPlan: Build.", MAKE, result="no rule")
DONE = atif_step("Plan: Stop.", ("call_1_task_complete", "mark_task_complete", {}))
REPLY = {"analysis": "It fails.\nTwice.", "plan": "Build.", "commands": [MAKE[2]], "task_complete": False}


def test_usage_and_parsed_arguments(run_of):
    run = run_of(atif_run())
    assert (run.agent, run.model, run.turns[0].usage, run.turns[1].usage) == ("helper", "m", Usage(30, 7, 20), None)
    assert [turn.rebuilt for turn in run.turns] == [True, False]


@pytest.mark.parametrize(("agent", "text"), [("openclaw", "(no assistant text)"), ("openhands", "Running make")])
def test_invented_text_is_not_served(run_of, agent, text):
    note = {"source": "system", "message": "Added context"}
    run = run_of(atif([note, atif_step(text, ("c1", "bash", PARSED))], agent))
    assert (run.turns[0].text, run.turns[0].rebuilt, histories(run)) == ("", True, [[("user", TASK)]])


def test_copied_and_scripted_steps_are_no_turns(run_of):
    steps = [atif_step("copied", result="ok", is_copied_context=True), atif_step("scripted", llm_call_count=0)]
    run = run_of(atif([*steps, atif_step(ANSWER)]))
    assert histories(run) == [[("user", TASK), ("assistant", "copied"), ("user", "ok")]]


def test_a_step_of_several_calls_is_flagged(tmp_path):
    (run,), report = read(write(tmp_path / "log", atif([atif_step(ANSWER, llm_call_count=2)])))
    assert run.turns[0].rebuilt
    assert "merges several model calls" in report.warnings[0]


def test_sub_agents_name_their_parent(tmp_path):
    reference = {"subagent_trajectory_ref": [{"trajectory_path": "trajectory.helper.json"}]}
    step = atif_step(ANSWER, observation={"results": [reference]})
    write(tmp_path / "trajectory.json", atif([step], subagent_trajectories=[atif_run(trajectory_id="inner")]))
    write(tmp_path / "trajectory.helper.json", atif_run(session_id="s2"))
    sessions = [(run.session, run.parent_session) for run in read(tmp_path)[0]]
    assert sessions == [("s2", "s1"), ("s1", None), ("s1/inner", "s1")]


def test_terminus_json_is_rebuilt_from_prose(run_of):
    run = run_of(atif([PROSE, DONE], "terminus-2"))
    first, last = run.turns
    assert json.loads(first.text) == REPLY
    assert json.loads(last.text) == {"analysis": "", "plan": "Stop.", "commands": [], "task_complete": True}
    assert (first.calls, first.rebuilt, first.tools, first.finish_reason) == ((), True, (), "stop")
    assert histories(run)[-1][-1] == ("user", "no rule")


def test_terminus_xml_is_rebuilt_unescaped(run_of):
    text = run_of(atif([PROSE], "terminus-2", {"parser": "xml"})).turns[0].text
    assert '<keystrokes duration="0.5">make <a\n</keystrokes>' in text


def test_terminus_raw_and_refused_replies_stay_verbatim(run_of):
    refused = atif_step("Analysis: no JSON", result="Previous response had parsing errors:\nERROR")
    run = run_of(atif([refused, atif_step('{"plan":  1}')], "terminus-2"))
    assert [(turn.text, turn.rebuilt) for turn in run.turns] == [("Analysis: no JSON", False), ('{"plan":  1}', False)]


def test_terminus_saved_responses_win(tmp_path):
    saved = write(tmp_path / "episode-0/response.txt", REPLY).read_text()
    write(tmp_path / "trajectory.json", atif([PROSE, DONE], "terminus-2"))
    (run,), _ = read(tmp_path)
    assert (run.turns[0].text, [turn.rebuilt for turn in run.turns]) == (saved, [False, True])


def write_summary(folder, copied_steps):
    """Returns the steps that stand for it in the run's own file."""
    references = []
    for kind in ("summary", "questions", "answers"):
        copied = [atif_step("Plan: copied", is_copied_context=True)] * (copied_steps - 1)
        steps = [*copied, {"source": "user", "message": f"{kind}?"}, atif_step(f"Plan: {kind}")]
        name = f"trajectory.summarization-1-{kind}.json"
        write(folder / name, atif(steps, f"terminus-2-summarization-{kind}", {"parent_session_id": "s1"}))
        references.append({"trajectory_path": name})
    note = {"source": "system", "message": "", "observation": {"results": [{"subagent_trajectory_ref": references}]}}
    return [note, {"source": "user", "message": "Go on."}]


@pytest.mark.parametrize(("copied_steps", "replies_sent"), [(2, 2), (1, 1)])
def test_a_terminus_summary_is_three_side_calls(tmp_path, copied_steps, replies_sent):
    steps = [atif_step("{1}", result="one"), atif_step("{2}", result="two"), *write_summary(tmp_path, copied_steps)]
    write(tmp_path / "trajectory.json", atif([*steps, DONE], "terminus-2"))
    (run,), report = read(tmp_path)
    sent = [TASK, "{1}", "one", "{2}"][: 2 * replies_sent]
    assert [(turn.side, [message.text for message in request]) for turn, request in run.requests()][2:] == [
        (True, [*sent, "summary?"]),
        (True, ["questions?"]),
        (True, [*sent, "summary?", "Plan: summary", "answers?"]),
        (False, [TASK, "questions?", "Plan: questions", "Go on."]),
    ]
    assert not report.warnings


def test_a_terminus_summary_without_its_files_is_told(tmp_path):
    write(tmp_path / "trajectory.json", atif([PROSE, *write_summary(tmp_path / "elsewhere", 1), DONE], "terminus-2"))
    assert "summarisation are missing" in read(tmp_path / "trajectory.json")[1].warnings[0]


def test_a_terminus_continuation_names_its_parent(run_of):
    run = run_of(atif([DONE], "terminus-2", {"continuation_index": 1}))
    assert (run.session, run.parent_session) == ("s1-cont-1", "s1")


def block(text, tokens, **extra):
    """A step as Harbor's older converters wrote it. `text` is a call's id if it starts with `c`."""
    more = {"metrics": tokens and {"prompt_tokens": tokens, "completion_tokens": 9}, "extra": extra}
    if text.startswith("c"):
        return atif_step(f"Executed Read {text}", (text, "Read", PARSED), result="read", **more)
    return atif_step(text, **more)


def replies(run):
    return [(turn.text, *(call.id for call in turn.calls)) for turn in run.turns]


@pytest.mark.parametrize("repeated", [100, None])
def test_the_blocks_of_one_call_are_one_turn(run_of, repeated):
    steps = [block("Both.", 100), block("c1", repeated), block("c2", repeated), block("c3", 200), block("End.", 300)]
    run = run_of(atif(steps, "claude-code"))
    assert replies(run) == [("Both.", "c1", "c2"), ("", "c3"), ("End.",)]
    assert [role for role, _ in histories(run)[1]] == ["user", "assistant", "tool", "tool"]
    assert run.turns[0].usage == Usage(100, 9)


def test_whole_calls_stay_apart_whatever_their_token_counts(run_of):
    whole = atif_step("First.", ("c1", "Read", PARSED), result="read", metrics={"prompt_tokens": 100})
    assert replies(run_of(atif([whole, block("End.", 100)], "claude-code"))) == [("First.", "c1"), ("End.",)]


@pytest.mark.parametrize("named", [True, False])
def test_side_chains_are_runs_of_their_own(tmp_path, named):
    first, second = ({"is_sidechain": True, "agent_id": name if named else None} for name in "ab")
    steps = [
        block("c1", 100),
        {"source": "user", "message": "Look here.", "extra": first},
        block("c2", 10, **first),
        block("Here.", 20, **first),
        {"source": "user", "message": "Look there.", "extra": second},
        block("There.", 10, **second),
        block("End.", 200),
    ]
    runs, report = read(write(tmp_path / "log", atif(steps, "claude-code")))
    assert list(map(replies, runs)) == [[("", "c1"), ("End.",)], [("", "c2"), ("Here.",)], [("There.",)]]
    assert ([run.parent_session for run in runs], report.warnings) == ([None, "s1", "s1"], [])


def test_codex_calls_keep_their_kind_and_their_bytes(run_of):
    details = {
        "c1": {"raw_arguments": "text(1)", "item_type": "custom_tool_call"},
        "c2": {"raw_arguments": '{"input":  "x"}', "item_type": "function_call"},
    }
    calls = ("c1", "exec", {"input": "text(1)"}), ("c2", "say", {"input": "x"}), ("w1", "web_search_call", {})
    (turn,) = run_of(atif([atif_step("", *calls, extra={"tool_call_details": details})], "codex")).turns
    assert [(call.arguments, call.freeform) for call in turn.calls] == [("text(1)", True), ('{"input":  "x"}', False)]
    assert turn.parts[-1].item["type"] == "web_search_call"


@pytest.mark.parametrize("unread", [{"toolCalls": [{}]}, {"message": [{"type": "image", "source": {}}]}])
def test_what_a_reply_loses_is_told(tmp_path, unread):
    _, report = read(write(tmp_path / "log", atif([{**atif_step(ANSWER), **unread}])))
    assert "is served without" in report.warnings[0]


def test_a_codex_summary_is_a_side_call(run_of):
    run = run_of(atif([block("c1", 100), block("So far.", 200), block("End.", 50)], "codex"))
    assert [turn.side for turn in run.turns] == [False, True, False]
    assert [role for role, _ in histories(run)[-1]] == ["user", "user"]
