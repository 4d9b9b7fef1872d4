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


def test_terminus_saved_responses_are_used_where_they_fit(tmp_path):
    saved = write(tmp_path / "episode-0/response.txt", REPLY).read_text()
    write(tmp_path / "episode-1/response.txt", {"plan": "Of another step."})
    write(tmp_path / "trajectory.json", atif([PROSE, DONE], "terminus-2"))
    (run,), _ = read(tmp_path)
    assert (run.turns[0].text, [turn.rebuilt for turn in run.turns]) == (saved, [False, True])


def test_terminus_summarisation(tmp_path):
    name = "trajectory.summarization-1-questions.json"
    references = {"results": [{"subagent_trajectory_ref": [{"trajectory_path": name}]}]}
    handoff = [{"source": "system", "message": "", "observation": references}, {"source": "user", "message": "Answers"}]
    write(tmp_path / "trajectory.json", atif([PROSE, *handoff, DONE], "terminus-2"))
    assert "summarisation are missing" in read(tmp_path)[1].warnings[0]

    asking = atif([atif_step("Plan: which?")], "terminus-2-summarization-questions", {"parent_session_id": "s1"})
    write(tmp_path / name, {**asking, "session_id": "s2"})
    write(tmp_path / "trajectory.cont-1.json", atif([DONE], "terminus-2", {"continuation_index": 1}))
    continuation, main, questions = read(tmp_path)[0]
    assert [text for _, text in histories(main)[-1]] == [TASK, TASK, "Plan: which?", "Answers"]
    assert (questions.agent, questions.parent_session, questions.turns[0].text) == ("terminus-2", "s1", "Plan: which?")
    assert (continuation.session, continuation.parent_session) == ("s1-cont-1", "s1")
