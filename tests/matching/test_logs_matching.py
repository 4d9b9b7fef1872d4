"""Which turn a request gets."""

import json

import pytest
from support import BASH, history, result, task, text_of, trajectory, turn, user

from replay_service.catalog.keys import hash_key
from replay_service.errors import UserError
from replay_service.files.history import Transcript
from replay_service.trajectory import Message, ToolCall, Trajectory, Turn

A, B = task("a", 4), task("b", 4)
SUMMARY = user("The history was compacted into this summary: work so far.")


def served(response):
    return text_of(response), response.headers["x-replay-outcome"]


def miss(response):
    assert (response.status_code, response.headers["x-should-retry"]) == (404, "false"), response.text
    return response.json()["error"]["code"].removeprefix("replay_")


def test_the_turn_is_the_count_in_any_order_and_again(serve):
    server = serve(A, B)
    for number in (2, 0, 1, 2):
        response = server.chat(history(B, number))
        assert served(response) == (f"b step {number}", "hit")
        assert (response.headers["x-replay-instance"], response.headers["x-replay-turn"]) == ("b", str(number))


def test_misses_say_why_and_are_counted_and_logged_without_prompt_text(serve, caplog):
    server = serve(A)
    assert miss(server.chat([user("# Task: c\nprivate words")])) == "unknown_task"
    assert miss(server.chat([*history(A, 3), A.turns[3].as_message(), user("more")])) == "exhausted"
    assert [server.metric("replay_misses_total", reason=reason) for reason in ("unknown_task", "exhausted")] == [1, 1]
    logged = [record.fields for record in caplog.records]
    assert [(line["reason"], line["instance"], line["turn"]) for line in logged] == [
        ("unknown_task", "c", 0),
        ("exhausted", "a", 4),
    ]
    assert "private" not in str(logged)


def test_on_miss_stop_gives_an_empty_stop_and_still_counts(serve):
    server = serve(A, on_miss="stop")
    response = server.chat([user("# Task: c")])
    assert served(response) == ("", "miss")
    assert response.json()["choices"][0]["finish_reason"] == "stop"
    assert server.metric("replay_misses_total") == 1


def test_the_url_and_the_header_come_before_the_marker(serve):
    server = serve(A, B)
    assert text_of(server.chat(history(A, 0), headers={"X-Replay-Instance": "b"})) == "b step 0"
    assert text_of(server.chat(history(A, 0), "/instances/b/v1/chat/completions")) == "b step 0"
    assert miss(server.chat(history(A, 1), headers={"X-Replay-Instance": "c"})) == "unknown_task"


def test_a_prompt_without_an_id_is_found_by_its_hash(serve):
    hashed = Trajectory((turn("by key"),), key=hash_key("# Task: ?\nsecond"))
    server = serve(trajectory(user("# Task: ?\nfirst"), turn("by text")), hashed)
    assert text_of(server.chat([user("# Task: ?\nfirst")])) == "by text"
    assert text_of(server.chat([user("# Task: ?\nsecond")])) == "by key"
    assert miss(server.chat([user("# Task: ?\nthird")])) == "unknown_task"


@pytest.mark.parametrize(
    "opening",
    [
        lambda text, host: [user(f"<environment_context><cwd>/{host}</cwd></environment_context>"), user(text)],
        lambda text, host: [
            user(f"# AGENTS.md instructions for /{host}\n<INSTRUCTIONS># Task: x</INSTRUCTIONS>"),
            user(text),
        ],
        lambda text, host: [user(f"<system-reminder>git on {host}\n# Task: other</system-reminder>\n{text}")],
        lambda text, host: [user(f"{text}\n<system_information>\nLinux {host}\n</system_information>\nGo.")],
        lambda text, host: [user(f"{text}\nCurrent terminal state:\nroot@{host}:/app#")],
        lambda text, host: [Message("system", f"cwd {host}"), user(f'"{text}"')],
    ],
)
def test_injected_context_neither_hides_a_task_nor_stands_for_one(serve, opening):
    server = serve(*(trajectory(*opening(text, "there"), turn(text)) for text in ("Fix x", "Fix y")))
    assert text_of(server.chat(opening("Fix x", "here"))) == "Fix x"
    assert miss(server.chat(opening("Fix z", "there"))) == "unknown_task"


@pytest.mark.parametrize(
    "opening",
    [
        lambda text: [Message("system", text), user("Begin")],
        lambda text: [user(f"<user_instructions>{text}</user_instructions>")],
        lambda text: [user(f"Do this.\nCurrent terminal state:\n{text}")],
        lambda text: [user(f"Do this. <INSTRUCTIONS>{text}</INSTRUCTIONS>")],
    ],
)
def test_tasks_that_differ_only_where_context_usually_stands_are_told_apart(serve, opening):
    server = serve(*(trajectory(*opening(text), turn(text)) for text in ("x", "y")))
    assert [text_of(server.chat(opening(text))) for text in ("x", "y")] == ["x", "y"]


def test_a_shared_demonstration_does_not_stand_for_the_task(serve):
    demo = [user("An example"), Message("assistant", "An answer")]
    recordings = [trajectory(*demo, user(t), turn(f"{t} 0"), user("out"), turn(f"{t} 1")) for t in ("x", "y")]
    server = serve(*recordings)
    assert served(server.chat(history(recordings[0], 0))) == ("x 0", "hit")
    assert served(server.chat(history(recordings[0], 1))) == ("x 1", "hit")
    assert miss(server.chat([*demo, user("z")])) == "unknown_task"


def test_a_heading_that_looks_like_a_marker_does_not_mix_tasks(serve):
    server = serve(*(trajectory(user(f"# Task: Fix the {part}"), turn(part)) for part in ("parser", "lexer")))
    assert text_of(server.chat([user("# Task: Fix the parser")])) == "parser"
    assert miss(server.chat([user("# Task: Fix the linker")])) == "unknown_task"


def test_task_options_choose_what_is_served(serve):
    server = serve(task("x-1"), task("x-2"), B, task=["x-*"], exclude_task=["*-2"])
    assert [server.chat([user(f"# Task: {name}")]).status_code for name in ("x-1", "x-2", "b")] == [200, 404, 404]
    with pytest.raises(UserError, match="nothing to serve"):
        serve(A, task=["z"])
    ticket = serve(trajectory(user("Ticket 7: old"), turn("seven")), task_pattern=r"^Ticket (\d+)")
    assert text_of(ticket.chat([user("Ticket 7: new")])) == "seven"


def test_all_attempts_are_kept(serve):
    first, second = task("a", tag="1"), task("a", tag="2")
    server = serve(first, second, on_repeat="last")
    assert text_of(server.chat(history(first, 0))) == "a2 step 0"
    assert text_of(server.chat(history(first, 0), headers={"X-Replay-Attempt": "0"})) == "a1 step 0"
    assert served(server.chat(history(first, 1))) == ("a1 step 1", "hit")
    assert miss(server.chat(history(first, 0), headers={"X-Replay-Attempt": "2"})) == "unknown_task"
    assert server.chat(history(first, 0), headers={"X-Replay-Attempt": "x"}).status_code == 400


def numbered(*commands, ending):
    """Every call has the id `call_0`, as some servers give them."""
    steps = [step for command in commands for step in (turn("", "call_0", command=command), result("call_0"))]
    return trajectory(user("# Task: a"), *steps, turn(ending))


def test_attempts_with_the_same_ids_are_told_apart_by_their_earlier_turns(serve):
    attempts = [numbered("x", "same", ending="after x"), numbered("y", "same", ending="after y")]
    server = serve(*attempts)
    assert [served(server.chat(history(a, 2))) for a in attempts] == [("after x", "hit"), ("after y", "hit")]


def test_attempts_that_begin_alike_follow_the_pinned_one(serve):
    attempts = [numbered("same", ending="first"), numbered("same", ending="second")]
    server = serve(*attempts, on_repeat="last")
    assert text_of(server.chat(history(attempts[0], 1), "/attempts/0/chat/completions")) == "first"
    assert text_of(server.chat(history(attempts[0], 1))) == "second"


def test_equal_text_turns_are_served_by_count_and_then_run_out(serve):
    recorded = trajectory(user("# Task: a"), turn("ok"), user("1"), turn("ok"), user("2"), turn("ok"))
    server = serve(recorded)
    assert [server.chat(history(recorded, n)).headers["x-replay-turn"] for n in range(3)] == ["0", "1", "2"]
    assert miss(server.chat([*history(recorded, 2), Message("assistant", "ok"), user("3")])) == "exhausted"


def test_a_thrown_away_reply_and_the_one_after_it_share_a_count(serve):
    transcript = Transcript()
    transcript.add(*history(A, 1))
    transcript.reply(turn("no action"), kept=False)
    transcript.add(user("Format error"))
    transcript.reply(turn("action", "c9"))
    transcript.add(result("c9"))
    transcript.reply(turn("end"))
    recorded = Trajectory(transcript.turns)
    server = serve(recorded)
    answers = [served(server.chat(history(recorded, number))) for number in range(3)]
    assert answers == [("no action", "hit"), ("action", "hit"), ("end", "hit")]
    assert not recorded.linear


def test_a_compacted_history_goes_on_after_its_last_turn(serve):
    server = serve(A, B)
    assert served(server.chat([history(A, 0)[0], SUMMARY, *history(A, 2)[-2:]])) == ("a step 2", "shifted")
    assert served(server.chat([SUMMARY, *history(B, 3)[-2:]])) == ("b done", "shifted")
    assert miss(server.chat([user("# Task: c"), *history(B, 3)[-2:]])) == "unknown_task"
    assert server.metric("replay_divergences_total") == 0


def test_a_task_that_speaks_of_a_summary_is_no_compaction(serve):
    steps = [step for n in range(2) for step in (turn("", f"c{n}"), result(f"c{n}"))]
    run = trajectory(user("# Task: s\nWrite a summary."), *steps, turn("done"))
    server, (_, *rest) = serve(run), history(run, 2)
    assert served(server.chat([user("# Task: s\nDelete the summary."), *rest[2:]])) == ("done", "diverged")
    assert server.chat([user("# Task: s\nIt was compacted."), *rest]).headers["x-replay-drift"] == "task"


def test_with_no_task_left_a_last_turn_in_several_recordings_is_ambiguous(serve):
    x, y = (trajectory(user(f"# Task: {n}"), turn("", "c"), result("c"), turn(f"{n} done")) for n in "xy")
    server = serve(x, y)
    assert miss(server.chat([SUMMARY, *history(x, 1)[1:]])) == "ambiguous"
    assert text_of(server.chat([SUMMARY, *history(x, 1)[1:]], headers={"X-Replay-Instance": "x"})) == "x done"
    other_command = turn("", "c", command="pwd").as_message()
    assert miss(server.chat([SUMMARY, other_command, result("c")])) == "unknown_task"


def test_an_unrecorded_last_turn_is_served_by_count_and_counted(serve):
    foreign = [history(A, 0)[0], turn("other", "other").as_message(), result("other")]
    server = serve(A)
    assert served(server.chat(foreign)) == ("a step 1", "diverged")
    assert server.metric("replay_divergences_total", kind="history") == 1
    assert served(serve(A, on_divergence="stop").chat(foreign)) == ("", "diverged")
    assert "divergence (history)" in serve(A, on_divergence="error").chat(foreign).json()["error"]["message"]
    assert served(serve(A, validate_observations=True).chat(foreign)) == ("a step 1", "diverged")


def test_an_unrecorded_message_after_tool_results_is_a_divergence_but_the_agents_own_reminder_is_none(serve):
    server = serve(task("a", 4, agent="claude-code"))
    assert served(server.chat([*history(A, 1), user("No tool call found")])) == ("a step 1", "diverged")
    assert served(server.chat([*history(A, 1), user("<system-reminder>x</system-reminder>")])) == ("a step 1", "hit")


def test_the_start_of_a_cut_reply_gets_that_turn_again(serve):
    server, start = serve(A), Message("assistant", "a st")
    reminder = user("<system-reminder>Your response was cut off.</system-reminder>")
    for kept in ([start], [start, reminder], [start, reminder, Message("assistant", "a step 1"), reminder]):
        assert served(server.chat([*history(A, 1), *kept])) == ("a step 1", "shifted")
    assert served(server.chat([*history(A, 1), start, user("some output")]))[1] == "diverged"


TASK = history(A, 0)[0].text
SIDE_CALLS = {
    "title": ([user("Generate a title for this conversation:"), user(f'"{TASK}"')], []),
    "title by system prompt": ([Message("system", "Reply with a short title."), user(TASK)], []),
    "summary of a transcript": ([user(f"<conversation>\n[User]: {TASK}\n[Assistant]: a step 0\n</conversation>")], []),
    "summary after results": ([*history(A, 2), user("Your task is to create a detailed summary.")], [BASH]),
    "summary at turn 0": ([user(f"{TASK}Write a summary of the conversation so far.")], [BASH]),
}


@pytest.mark.parametrize("name", SIDE_CALLS)
def test_a_side_call_never_takes_a_main_turn(serve, name):
    messages, tools = SIDE_CALLS[name]
    assert miss(serve(A).chat(messages, tools=tools)) == "side_call"


@pytest.mark.parametrize("name", list(SIDE_CALLS)[:4])
def test_nor_where_the_recording_has_no_prompts(serve, tmp_path, name):
    bare = [Turn(t.parts, inputs=tuple(m for m in t.inputs if m.role == "tool")) for t in A.turns]
    server, (messages, tools) = serve(Trajectory(tuple(bare), key="a")), SIDE_CALLS[name]
    assert miss(server.chat(messages, tools=tools)) == "side_call"
    assert text_of(server.chat([user("# Task: a\nAdd a title and a summary to the page.")])) == "a step 0"


@pytest.mark.parametrize("name", SIDE_CALLS)
def test_a_recorded_side_call_is_served_and_leaves_the_main_turns_alone(serve, name):
    messages, tools = SIDE_CALLS[name]
    side = Turn(turn("aside").parts, inputs=tuple(messages), rewrites=True, side=True, tools=tuple(tools))
    server = serve(Trajectory((side, *A.turns)))
    assert served(server.chat(messages, tools=tools)) == ("aside", "hit")
    assert [text_of(server.chat(history(A, n), tools=[BASH])) for n in range(3)] == [f"a step {n}" for n in range(3)]


def test_a_bare_marker_and_a_task_about_summaries_get_turn_0(serve):
    wish = user("Summarize this conversation: [Assistant]: hi")
    server = serve(A, trajectory(wish, turn("a summary")))
    assert text_of(server.chat([user("# Task: a")])) == "a step 0"
    assert text_of(server.chat([wish])) == "a summary"


def test_a_sub_agent_gets_its_own_turns_or_a_miss(serve):
    prompt = "List the files of\n# Task: a"
    delegate = Turn((ToolCall("d", "Agent", json.dumps({"prompt": prompt})),))
    parent = trajectory(user(TASK), turn("parent", "p"), result("p"), delegate, session="s")
    child = trajectory(user(prompt), turn("child"), parent_session="s")
    silent = trajectory(user("Look around"), turn("silent child"), parent_session="s")
    server = serve(parent, child, silent)
    assert [text_of(server.chat([user(text)])) for text in (TASK, prompt, "# Task: a")] == ["parent", "child", "parent"]
    assert text_of(server.chat([user("Look around")], "/instances/a/attempts/0/chat/completions")) == "silent child"
    assert miss(serve(parent).chat([user(prompt)], tools=[BASH])) == "side_call"


def test_turns_come_from_the_spool_whatever_the_cache_holds_or_the_source_becomes(serve, tmp_path):
    server = serve(A, B, cache_bytes=0)
    (tmp_path / "store.jsonl").write_text("gone")
    assert [text_of(server.chat(history(recorded, 1))) for recorded in (A, B, A)] == [
        "a step 1",
        "b step 1",
        "a step 1",
    ]


def test_a_recording_with_the_rest_of_a_cut_reply_in_it_serves_a_clean_run(serve):
    start = [user("# Task: a"), turn("", "c"), result("c")]
    server = serve(trajectory(*start, Message("assistant", "do"), user("Go on"), turn("done")))
    clean = [start[0], start[1].as_message()]
    assert served(server.chat([*clean, result("c")])) == ("done", "hit")
    assert served(server.chat([*clean, result("c", "returncode: 3")])) == ("done", "diverged")
