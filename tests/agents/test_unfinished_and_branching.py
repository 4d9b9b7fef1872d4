"""Runs that were stopped, sessions that branch, and replies that all have one id."""

import json

import pytest
from log_samples import (
    ANSWER,
    GEMINI_HEADER,
    TASK,
    assistant,
    atif,
    atif_run,
    atif_step,
    chat,
    claude,
    claude_call,
    claude_reply,
    claude_result,
    claude_user,
    gemini_messages,
    gemini_say,
    histories,
    nemo_run,
    openhands,
    qwen_say,
    read,
    request_rows,
    sdk_call,
    sdk_result,
    sdk_say,
    user,
    with_ids,
    write,
)

from replay_service.errors import UserError


def texts(run):
    return [turn.text for turn in run.turns]


SPEAKERS = {
    "claude": (claude_user, lambda text: claude_reply(text, text)),
    "qwen": (lambda text, **more: qwen_say("user", text, **more), lambda text: qwen_say("assistant", text)),
}


def session(agent, parents):
    """Prompt N and its reply are the lines u(2N) and u(2N+1). `parents` has those that do not follow the last line."""
    say, reply = SPEAKERS[agent]
    links = [{"parentUuid": parent} if parent else {} for parent in parents]
    return claude([line for n, link in enumerate(links) for line in (say(f"q{n}", **link), reply(f"a{n}"))])


@pytest.mark.parametrize("agent", SPEAKERS)
@pytest.mark.parametrize(
    ("parents", "kept"),
    [
        ([None, None, "u1", "u3"], [0, 1, 3]),  # back, and then forward to the first branch
        ([None, None, None, "u1", "u3", None], [0, 1, 4, 5]),  # into the middle of that branch
        ([None, "unwritten", "unwritten"], [0, 1, 2]),
        ([None, "unwritten", "u1"], [0, 2]),
    ],
)
def test_the_conversation_is_the_branch_that_ends_the_file(run_of, agent, parents, kept):
    run = run_of(session(agent, parents))
    assert [text for _, text in histories(run)[-1]] == [text for n in kept for text in (f"q{n}", f"a{n}")][:-1]
    assert texts(run) == [f"a{n}" for n in kept]


def test_a_new_branch_may_start_with_a_line_that_is_no_prompt(run_of):
    note = {"type": "attachment", "parentUuid": "u1"}
    lines = [claude_user(TASK), claude_reply("m1", "one"), claude_user("Oops"), claude_reply("m2", "left"), note]
    assert texts(run_of(claude([*lines, claude_user("Better"), claude_reply("m3", "two")]))) == ["one", "two"]


def test_a_reply_that_the_session_passes_over_is_told(tmp_path):
    lines = [claude_user(TASK), claude_reply("m1", claude_call("c1")), claude_result("c1"), claude_reply("m2", "left")]
    lines += [claude_user("Next.", parentUuid="u2"), claude_reply("m3", ANSWER)]
    (run,), report = read(write(tmp_path / "log.jsonl", claude(lines)))
    assert texts(run) == ["", ANSWER]
    assert "log.jsonl:4: the session goes on from before this reply" in report.warnings[0]


def relayed(block, tokens):
    line = claude_reply("relay", block)
    line["message"]["usage"] = {"input_tokens": tokens}
    return line


@pytest.mark.parametrize("tokens", [(10, 20, 30, 40), (0, 0, 0, 0), (7, 7, 7, 7)])
def test_replies_with_one_id_stay_apart(run_of, tokens):
    lines = [claude_user(TASK), relayed("Two.", tokens[0]), *(relayed(claude_call(c), tokens[0]) for c in "ab")]
    lines += [claude_result("a"), claude_result("b"), relayed(claude_call("c"), tokens[1]), claude_result("c")]
    run = run_of(claude([*lines, relayed(ANSWER, tokens[2]), claude_user("Thanks."), relayed("Bye.", tokens[3])]))
    replies = [(turn.text, *(call.id for call in turn.calls)) for turn in run.turns]
    assert replies == [("Two.", "a", "b"), ("", "c"), (ANSWER,), ("Bye.",)]


def test_a_result_between_the_calls_of_a_relayed_reply_does_not_split_it(run_of):
    lines = [relayed(claude_call("a"), 10), claude_result("a"), relayed(claude_call("b"), 10), claude_result("b")]
    run = run_of(claude([claude_user(TASK), *lines, relayed(claude_call("c"), 20)]))
    assert [len(turn.calls) for turn in run.turns] == [2, 1]


def test_openhands_replies_with_one_id_keep_their_own_usage(run_of):
    events = [sdk_say("user", TASK), sdk_call("c1"), sdk_result("c1"), sdk_call("c2"), sdk_result("c2")]
    usages = [{"response_id": "r1", "prompt_tokens": tokens} for tokens in (10, 20)]
    run = run_of([{"history": with_ids(events), "metrics": {"token_usages": usages}}])
    assert [turn.usage.prompt_tokens for turn in run.turns] == [10, 20]


@pytest.mark.parametrize(("lines", "target"), [(3, "e0"), (2, "e0"), (2, "e1")])
def test_gemini_keeps_its_turns_when_it_is_stopped(run_of, lines, target):
    assert texts(run_of([GEMINI_HEADER, *gemini_messages()[:lines], {"$rewindTo": target}])) == ["Building."]


def test_gemini_starts_another_run_after_it_was_stopped(runs_of):
    again = [gemini_say("user", "Try this.", id="p"), gemini_say("gemini", ANSWER, id="r")]
    runs = runs_of([GEMINI_HEADER, *gemini_messages()[:3], {"$rewindTo": "e0"}, *again])
    assert list(map(histories, runs)) == [[[("user", TASK)]], [[("user", "Try this.")]]]


@pytest.mark.parametrize("sources", [("agent",), ()])
def test_openhands_actions_need_no_source(run_of, sources):
    events = [{"action": "initialize", "args": {}}, *openhands(), {"action": "message", "args": {"content": "Thanks."}}]
    run = run_of([[{k: v for k, v in event.items() if k != "source" or v in sources} for event in events]])
    assert (texts(run), [message.text for message in run.trailing]) == (["Building.", ANSWER], ["Thanks."])


@pytest.mark.parametrize("task_later", [TASK, "[hidden]"])
def test_nemo_gym_transitions_are_one_run(run_of, task_later):
    *first, answer = nemo_run()["response"]["output"]
    states = [[user(TASK), *first], [user(task_later), *first, answer], [user(task_later), *first, answer, answer]]
    run = run_of([{"responses_create_params": {"input": []}, "response": {"output": states}}])
    assert texts(run) == ["Building.", ANSWER, ANSWER]
    assert [history[0] for history in histories(run)[:2]] == [("user", TASK), ("user", task_later)]


def terminus_trial(folder, steps, episodes=3, ids=True):
    """The ATIF file has the first `steps` of the episodes, and there is none for None."""
    history = [user(TASK)]
    for n in range(episodes):
        write(folder / f"agent/episode-{n}/debug.json", {"messages": history, "log_event_type": "post_api_call"})
        (folder / f"agent/episode-{n}/prompt.txt").write_text(history[-1]["content"])
        (folder / f"agent/episode-{n}/response.txt").write_text(f"reply {n}")
        history = [*history, assistant(f"reply {n}"), user(f"screen {n}")]
    if steps is not None:
        calls = [[(f"call_{n}_1", "bash_command", {"keystrokes": "ls"})] * ids for n in range(steps)]
        logged = [atif_step("Plan: Look.", *calls[n], result=f"screen {n}") for n in range(steps)]
        write(folder / "agent/trajectory.json", atif(logged, "terminus-2"))
    return folder


WHOLE = [TASK, "reply 0", "screen 0", "reply 1", "screen 1"]


@pytest.mark.parametrize("steps", [3, 2, 0, None])
@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize(("folder", "name"), [("build__Ab3", "build"), ("copied", None)])
def test_a_stopped_terminus_trial_is_one_run_with_every_reply(tmp_path, steps, ids, folder, name):
    (run,), report = read(terminus_trial(tmp_path / folder, steps, ids=ids))
    assert (run.instance_id, texts(run)) == (name, ["reply 0", "reply 1", "reply 2"])
    assert [text for _, text in histories(run)[-1]] == WHOLE
    assert (run.linear, any(turn.rebuilt for turn in run.turns), report.warnings) == (True, False, [])


def test_a_torn_dump_and_an_unanswered_call_cost_nothing(tmp_path):
    agent = terminus_trial(tmp_path / "build__Ab3", 2, episodes=4) / "agent"
    (agent / "episode-2/debug.json").write_text('{"messages": [{"role": "user", "cont')
    (agent / "episode-3/response.txt").write_text("ERROR!! NONE of the actions you just requested were performed")
    (run,), report = read(tmp_path)
    assert ([text for _, text in histories(run)[-1]], report.unread) == (WHOLE, [])


def test_the_last_episode_goes_to_the_last_file_of_a_run(tmp_path):
    agent = terminus_trial(tmp_path, 1) / "agent"
    write(agent / "trajectory.cont-1.json", atif([atif_step("reply 1")], "terminus-2", {"continuation_index": 1}))
    assert sorted(map(texts, read(tmp_path)[0])) == [["reply 0"], ["reply 1", "reply 2"]]


def test_an_unfinished_trial_is_named_as_the_finished_ones_are(tmp_path):
    tasks = {"a__1": {"path": "set/a"}, "a__2": {"path": "set/a"}, "b__1": {"path": "set/b-2"}, "c": {"name": "org/c"}}
    for folder, task in tasks.items():
        write(tmp_path / folder / "config.json", {"task": task})
        write(tmp_path / folder / "agent/trajectory.json", atif_run())
    rewards = {"tests": 0.5, "style": 1.0}
    result = {"task_name": "org/a", "config": {"task": tasks["a__2"]}, "verifier_result": {"rewards": rewards}}
    write(tmp_path / "a__2/result.json", result)
    runs = [(run.instance_id, run.rewards) for run in read(tmp_path)[0]]
    assert runs == [("org/a", {}), ("org/a", rewards), ("b-2", {}), ("org/c", {})]


def test_an_unfinished_trial_with_a_damaged_config_is_reported_and_not_misnamed(tmp_path):
    for folder in ("a__1", "b__1"):
        write(tmp_path / folder / "config.json", {"task": {"name": "org/task"}})
        write(tmp_path / folder / "agent/trajectory.json", atif_run())
    (tmp_path / "b__1/config.json").write_text('{"task": {"name": "org/other"},}')
    with pytest.raises(UserError, match=r"b__1/config\.json:1: not valid JSON"):
        read(tmp_path)
    assert [run.instance_id for run in read(tmp_path, skip_damaged=True)[0]] == ["org/task"]


@pytest.mark.parametrize("folder", ["build__Ab3/agent/completions", "eval/llm_completions/build"])
def test_request_dumps_with_no_log_beside_them_are_one_run(tmp_path, folder):
    for number, row in enumerate(request_rows([*chat(), user("Thanks."), assistant("Bye.")]), 9):
        write(tmp_path / folder / f"model-{number}.json", row)
    assert list(map(texts, read(tmp_path)[0])) == [["Building.", ANSWER, "Bye."]]


FOREIGN = {
    "export.json": json.dumps({"messages": [{"info": {"role": "assistant"}, "parts": []}]}),
    "events.jsonl": '{"type": "thread.started"}\n{"item": {"type": "agent_message", "text": "Hi."}}\n',
    "output.txt": 'Starting\n{"type": "step_start"}\n{"type": "tool_use", "part": {}}\n',
    ".aider.chat.history.md": "#### Hi\n\nHello.\n",
}


@pytest.mark.parametrize("name", FOREIGN)
def test_another_agents_log_is_told_unless_its_trial_has_it_converted(tmp_path, name):
    for folder in ("loose", "build__Ab3/agent"):
        write(tmp_path / folder / "trajectory.json", atif_run())
        (tmp_path / folder / name).write_text(FOREIGN[name])
    runs, report = read(tmp_path)
    assert (len(runs), [path for path, _ in report.skipped]) == (2, [tmp_path / "loose" / name])
    assert "looks like an agent's log" in report.unread[0]
