"""What is a difference, and which recorded turn is chosen."""

import dataclasses
import json
from itertools import permutations

import httpx
import pytest
from msgspec.structs import replace
from proxied import call, recorded, seen, system
from support import BASH, catalog_of, chat_body, history, result, task, trajectory, turn, user
from upstreams import answer_with, mock_upstream

from replay_service.catalog.keys import Keys
from replay_service.catalog.load import LoadReport, load
from replay_service.catalog.readiness import summaries
from replay_service.catalog.store import Catalog
from replay_service.matching.query import Pin
from replay_service.settings import Settings
from replay_service.testing import replaying
from replay_service.trajectory import Message, ToolCall, Turn, Wire

LS = turn("", "c", command="ls")
TASK = user("Mend it.")


def replace_body(request, body):
    return dataclasses.replace(request, body=json.dumps(body).encode())


def after(*outputs, start=(TASK,)):
    """A history in which each reply is `ls`."""
    return [*start, *(message for output in outputs for message in (LS.as_message(), result("c", output)))]


def test_the_same_request_is_served_whatever_the_application_does_to_its_history(proxied):
    odd = [Message("assistant", "made up"), result("x", "out of nowhere")]
    server = proxied(call([TASK], "first"), call(odd, "second"), call([*odd, TASK, TASK], "third"))
    assert [seen(server.chat(m)) for m in ([*odd, TASK, TASK], odd)] == ["third: hit", "second: hit"]


def test_the_same_messages_with_other_tools_are_another_request(proxied):
    server = proxied(call([TASK], "with", tools=[BASH]), call([TASK], "without"))
    assert [seen(server.chat([TASK], tools=tools)) for tools in ([BASH], [])] == ["with: hit", "without: hit"]


def test_the_same_request_is_found_without_masking_any_text(proxied, monkeypatch):
    server = proxied(call([TASK], LS), call(after("ok"), "done"))
    monkeypatch.delattr(Keys, "outline")
    assert seen(server.chat(after("ok"))) == "done: hit"


def test_follow_ups_to_one_greeting_each_get_their_own_reply(proxied):
    start = [user("Hello"), Message("assistant", "Hi")]
    wishes = ["Ship it.", "Refund it.", "Cancel it."]
    server = proxied(call(start[:1], "Hi"), *(call([*start, user(wish)], wish) for wish in wishes))
    assert [seen(server.chat([*start, user(wish)])) for wish in wishes] == [f"{wish}: hit" for wish in wishes]
    assert "diverged" in seen(server.chat([*start, user("Burn it.")]))


@pytest.mark.parametrize(
    ("then", "now"),
    [
        ("on 2031-05-06", "on 2031-05-17"),
        ("at 2031-05-06T09:08:07.123+02:00", "at 2032-01-01T23:59:00.9+01:00"),
        ("Tuesday, May 6, 2031 at 9:08 AM", "Friday, December 12, 2031 at 11:30 PM"),
        ("Tue May  6 09:08:07 2031", "Wed Dec 17 10:00:00 2031"),
        ("6 May 2031, 06.05.2031", "17 June 2031, 17.06.2031"),
        ("ticket 8481d781-63ee-4a88-bc42-108a05da73b5", "ticket 78f29c0a-ee76-47ae-b395-7b166b84e700"),
        ("in /tmp/tmpab12/a.py and /tmp/run/monday", "in /tmp/tmpzz_9/a.py and /tmp/other"),
        ("see call_9fA3", "see call_77"),
    ],
)
def test_what_changes_from_run_to_run_is_masked(then, now):
    assert Keys(Settings()).masked(then) == Keys(Settings()).masked(now) != then


@pytest.mark.parametrize("text", ["a.py:12:34", "pay 2031 now", "version 1.2.3", "call_tool", "/tmp/a.py"])
def test_other_text_is_not(text):
    assert Keys(Settings()).masked(text).endswith(text.removeprefix("/tmp/"))


def test_on_another_day_an_agent_and_its_guardrail_keep_their_own_replies(proxied):
    def request(role, day):
        return [system(f"You are {role}. Today is 2031-05-0{day}."), TASK]

    roles = "the agent", "a guardrail"
    for fresh, outcome in ((), "hit (system)"), (["dates"], "hit"):
        server = proxied(*(call(request(role, 6), role) for role in roles), fresh=fresh)
        assert [seen(server.chat(request(role, 7))) for role in roles] == [f"{role}: {outcome}" for role in roles]


def test_ignore_masks_what_the_user_names(proxied):
    calls = [call([user("Order #12: mend it")], "mended")]
    assert seen(proxied(*calls).chat([user("Order #99: mend it")])) == "replay_unknown_task: miss"
    assert seen(proxied(*calls, ignore=[r"#\d+"]).chat([user("Order #99: mend it")])) == "mended: hit"


def test_a_reply_that_the_agent_made_up_may_have_new_ids_but_no_other_text(proxied):
    def request(call_id, day):
        return [*after("ok"), turn(f"Handing back on 2031-05-0{day}", call_id).as_message(), result(call_id)]

    server = proxied(call([TASK], LS), call(request("x", 6), "thanks"), call([*request("x", 6), *after("a")[1:]], "no"))
    assert [seen(server.chat(request("y", day))) for day in (6, 7)] == ["thanks: hit", "thanks: diverged"]


@pytest.mark.parametrize(
    ("change", "kinds"),
    [
        ({"messages": [system("Be long."), user("# Task: t-1\nMend it."), *after("ok")[1:]]}, "system"),
        ({"messages": [system("Be brief."), user("# Task: t-1\nBreak it."), *after("ok")[1:]]}, "task"),
        ({"messages": [system("Be brief."), user("# Task: t-1\nMend it."), *after("fine")[1:]]}, "output"),
        ({"tools": [{**BASH, "description": "Run anything."}]}, "tools"),
        ({"tools": [{**BASH, "parameters": {}}], "model": "other"}, "tools,model"),
        ({"tools": []}, "tools"),
        ({"response_format": {"type": "json_object"}}, "options"),
        ({"tool_choice": "none"}, "options"),
        ({"seed": 2}, "model"),
    ],
)
def test_drift_is_served_and_counted_and_logged_once_or_with_strict_refused(proxied, caplog, change, kinds):
    request = {
        "messages": [system("Be brief."), user("# Task: t-1\nMend it."), *after("ok")[1:]],
        "tools": [BASH],
        "seed": 1,
    }
    calls = [call(**{**request, "messages": request["messages"][:2]}, reply=LS), call(**request, reply="done")]
    server = proxied(*calls)
    assert [seen(server.chat(**request | change)) for _ in range(2)] == [f"done: hit ({kinds})"] * 2
    assert [server.metric("replay_drift_total", kind=kind) for kind in kinds.split(",")] == [2] * len(kinds.split(","))
    assert [record.fields["reason"] for record in caplog.records] == kinds.split(",")
    assert seen(proxied(*calls, strict=True).chat(**request | change)) == f"replay_drift: refused ({kinds})"


def test_a_change_in_the_middle_of_a_history_is_seen(proxied):
    server = proxied(*(call(after(*"abc"[:n]), LS) for n in range(3)), call(after("a", "b", "c"), "done"))
    assert seen(server.chat(after("x", "b", "c"))) == "done: hit (output)"
    edited = after("a", "b", "c")
    edited[1] = replace(edited[1], text="I was edited.")
    assert seen(server.chat(edited)) == "done: diverged"


def test_what_a_log_does_not_hold_is_no_drift(serve):
    server = serve(trajectory(TASK, turn("done"), model="vendor/big-2031"), strict=True)
    for model in ("big", "replay"):
        assert seen(server.chat([system("Any"), TASK], tools=[BASH], seed=3, model=model)) == "done: hit"
    assert seen(server.chat([TASK], model="small")) == "replay_drift: refused (model)"


def test_one_agents_patterns_hide_nothing_in_anothers_text(proxied):
    def request(wish):
        return [user(f"Mend it.<environment_context>{wish}</environment_context>")]

    assert seen(proxied(call(request("a"), "done")).chat(request("b"))) == "done: hit (task)"
    codex = {"user-agent": "codex/1"}
    assert seen(proxied(call(request("a"), "done", headers=codex)).chat(request("b"), headers=codex)) == "done: hit"


def test_a_user_message_is_drift_only_where_it_carries_a_tools_output(serve):
    def request(text):
        return [TASK, Message("assistant", "ls"), user(text)]

    for agent, outcome in (("terminus-2", "done: hit (output)"), (None, "done: diverged")):
        server = serve(trajectory(TASK, turn("ls"), user("a.py"), turn("done"), agent=agent))
        assert seen(server.chat(request("b.py"))) == outcome


def test_an_unrecorded_task_never_gets_anothers_turn(proxied):
    server = proxied(call([TASK], LS), call(after("build"), "rm -r build"))
    for text in ("Add a test.", "Add a summary to the page."):
        assert seen(server.chat(after("build", start=[user(text)]))) == "replay_unknown_task: miss"


def test_a_log_without_images_answers_a_request_with_one(serve):
    def ask(server, data):
        content = [{"type": "text", "text": TASK.text}, {"type": "image_url", "image_url": {"url": data}}]
        return server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": content}]})

    assert seen(ask(serve(trajectory(TASK, turn("a log lacks it"))), "cat")) == "a log lacks it: hit"


def test_a_history_that_the_agent_never_sent_diverges(proxied):
    trimmed = proxied(
        call([TASK], turn("", "d")), call([TASK, turn("", "d").as_message(), result("d")], LS), call(after("b"), "done")
    )
    assert seen(trimmed.chat([TASK, turn("", "d").as_message(), result("d"), *after("b")[1:]])) == "done: diverged"


def test_a_kept_start_of_a_cut_reply_is_no_difference_later_on(proxied):
    reply, cut = turn("Let me look.", "c"), Message("assistant", "Let me")
    server = proxied(call([TASK], reply), call([TASK, reply.as_message(), result("c")], "done"), strict=True)
    assert seen(server.chat([TASK, cut, reply.as_message(), result("c")])) == "done: shifted"
    assert seen(server.chat([TASK, replace(reply.as_message(), text="Let meLet me look."), result("c")])) == "done: hit"


def test_an_empty_reply_is_a_cut_one_only_if_it_holds_reasoning(proxied):
    reply = turn("Let me look.", "c")
    server = proxied(call([TASK], reply), call([TASK, reply.as_message(), result("c")], "done"))

    def outcome_with(kept):
        body = chat_body([TASK, reply.as_message(), result("c")])
        body["messages"].insert(1, {"role": "assistant", "content": "", **kept})
        return seen(server.http.post("/v1/chat/completions", json=body))

    assert outcome_with({"reasoning_content": "First I"}) == "done: shifted"
    assert outcome_with({}) == "done: diverged"


def test_a_log_does_not_excuse_another_argument_or_a_dropped_turn(serve):
    run, server = task("a", 4), serve(task("a", 4))
    sent = Message("assistant", "a step 0", (ToolCall("call_a_0", "bash", '{"command": "ls", "quiet": false}'),))
    assert seen(server.chat([history(run, 0)[0], sent, result("call_a_0")])) == "a step 1: diverged"
    assert seen(server.chat([history(run, 0)[0], *history(run, 2)[-2:]])) == "a step 2: diverged"


@pytest.mark.parametrize(("logged", "asked"), [("gpt-4", "gpt-4o"), ("sonnet-4", "sonnet-4-5"), ("o3-mini", "o3")])
def test_a_logs_model_is_not_one_whose_name_it_starts(serve, logged, asked):
    assert seen(serve(trajectory(TASK, turn("ok"), model=logged)).chat([TASK], model=asked)) == "ok: hit (model)"


def test_a_log_without_tools_still_shows_one_that_the_agent_lacks(serve):
    server = serve(trajectory(TASK, turn("go", "c")))
    offers = [[BASH], [{"name": "other"}], [{"type": "namespace", "name": "shell", "tools": [BASH]}], []]
    assert [seen(server.chat([TASK], tools=tools)) for tools in offers] == [
        "go: hit",
        "go: hit (tools)",
        *["go: hit"] * 2,
    ]


def test_ignore_field_covers_options_tools_and_items(proxied):
    def body(mark):
        messages = [{"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {"ttl": mark}}]}]
        return {"model": "m", "messages": messages, "tools": [{**BASH, "cache_control": mark}], "cache_control": mark}

    recorded_call = (replace_body(call([TASK], "ok")[0], body("1h")), turn("ok"))
    for ignored, outcome in ((), "ok: hit (tools,options,fields)"), (["cache_control"], "ok: hit"):
        assert (
            seen(proxied(recorded_call, ignore_field=ignored).http.post("/chat/completions", json=body("5m")))
            == outcome
        )


def test_each_of_many_chats_that_open_alike_keeps_its_answer_on_another_day(proxied):
    def chat(number, day):
        return [user("Hello"), Message("assistant", "Hi"), user(f"[2031-05-0{day}] The balance of account {number}?")]

    server = proxied(*(call(chat(number, 6), str(number)) for number in range(100)))
    assert [seen(server.chat(chat(n, 7))) for n in (0, 35, 99)] == [f"{n}: hit (task)" for n in (0, 35, 99)]


def test_a_redacted_text_stands_for_anything_in_its_place_and_for_nothing_around_it(serve):
    server = serve(*(trajectory(user(f"Write to [redacted] about {n}."), turn(str(n))) for n in range(3)), strict=True)
    assert seen(server.chat([user("Write to ann@example.org and\nbob about 1.")])) == "1: hit"
    assert seen(server.chat([user("Write to ann@example.org about 4.")])) == "replay_unknown_task: miss"


def test_a_providers_error_is_no_hit_and_is_passed_over_where_the_request_later_succeeded(proxied):
    error = Turn((), wire=Wire("chat", 429, body={"error": {"code": "busy", "message": "Busy."}}), unread=True)
    server = proxied(call([TASK], error), call([TASK], "fallback", model="other"), on_repeat="next")
    assert [seen(server.chat([TASK], model=m)) for m in ("m", "other")] == ["busy: provider_error", "fallback: hit"]
    for repeat in ("last", "next"):
        server = proxied(call([TASK], error), call([TASK], "at last"), on_repeat=repeat)
        assert [seen(server.chat([TASK])) for _ in range(2)] == ["at last: hit"] * 2
    with mock_upstream(lambda _: answer_with(turn("live"))) as upstream:
        assert (
            seen(proxied(call([TASK], error), on_miss="forward", upstream=upstream.url).chat([TASK]))
            == "live: forwarded"
        )


def test_strict_refuses_a_divergence_that_has_no_drift(serve):
    run = trajectory(TASK, turn("How?"), user("By sea."), turn("Shipped."))
    assert seen(serve(run, strict=True).chat([*history(run, 1)[:2], user("By air.")])) == "replay_divergence: diverged"


def test_one_turn_is_rendered_apart_for_each_model_that_asks(serve):
    server = serve(trajectory(TASK, turn("ok")))
    assert [server.chat([TASK], model=model).json()["model"] for model in "aba"] == list("aba")


def test_after_a_compaction_call_ids_tell_equal_replies_apart(serve):
    steps = [step for n in range(4) for step in (turn("", f"c{n}"), result(f"c{n}"))]
    server = serve(trajectory(TASK, *steps, turn("done")))
    assert server.chat([TASK, steps[2].as_message(), steps[3]]).headers["x-replay-turn"] == "2"


def test_a_foreign_reply_is_counted_in_the_attempt_that_the_run_began_with(serve):
    first, second = task("a", 4, tag="1"), task("a", 4, tag="2")
    foreign = [*history(first, 1), turn("other", "x").as_message(), result("x")]
    assert seen(serve(first, *[second] * 70).chat(foreign)) == "a1 step 2: diverged"


def test_by_count_a_sub_agent_does_not_answer_for_its_parent(serve):
    parent, child = task("a", session="s"), task("a", tag="-child", parent_session="s")
    foreign = [history(parent, 0)[0], turn("other", "x").as_message(), result("x")]
    assert seen(serve(parent, child).chat(foreign)) == "a step 1: diverged"


def runs(*endings, start=(TASK,)):
    """Attempts that begin with `ls`. Each ending is its outputs, and then its reply."""
    return [
        trajectory(*start, *(step for output in outputs for step in (LS, result("c", output))), turn(reply))
        for *outputs, reply in endings
    ]


class TestTheFewestAndLightestDifferences:
    """In each, the right recording is the first. If they were equal, the last would be served."""

    def test_the_same_task_text(self, serve):
        one, other = (runs(("ok", text), start=[user(f"# Task: t-1\n{text}")])[0] for text in ("Mend", "Break"))
        other = replace(other, turns=(other.turns[0], replace(other.turns[1], inputs=(result("c", "fine"),))))
        assert seen(serve(one, other).chat(after("fine", start=[user("# Task: t-1\nMend")]))) == "Mend: hit (output)"

    def test_the_likest_last_user_message(self, serve):
        wish = "Please ship it to my home address as soon as you"
        endings = [(f"{wish} can", "shipped"), ("No", "no")]
        server = serve(*(trajectory(TASK, turn("How?"), user(prompt), turn(reply)) for prompt, reply in endings))
        assert seen(server.chat([TASK, Message("assistant", "How?"), user(f"{wish} may")])) == "shipped: diverged"

    def test_a_word_in_common_is_no_likeness(self, serve):
        def run(output, prompt, ending):
            return trajectory(TASK, LS, result("c", output), turn("How?"), user(prompt), turn(ending))

        server = serve(run("x", "By sea", "right"), run("y", "Ship it home", "wrong"))
        sent = [*after("x"), Message("assistant", "How?"), user("Cancel it")]
        assert seen(server.chat(sent)) == "right: diverged"

    def test_no_other_reply_in_the_history(self, serve):
        def run(first, output, ending):
            return trajectory(TASK, first, result("b", output), LS, result("c", "ok"), turn(ending))

        sent = [TASK, turn("", "new", command="a").as_message(), result("new", "y"), *after("ok")[1:]]
        server = serve(run(turn("", "b", command="a"), "x", "right"), run(turn("", "b", command="z"), "y", "wrong"))
        assert seen(server.chat(sent)) == "right: hit (output)"

    def test_as_many_replies(self, serve):
        server = serve(*runs(("a", "b", "c", "done")))
        sent = after("a", "c")
        sent[1:3] = turn("", "new", command="ls").as_message(), result("new", "a")
        assert server.chat(sent).headers["x-replay-turn"] == "2"

    def test_the_same_status(self, serve):
        server = serve(*runs(("returncode: 1\na", "failed"), ("returncode: 0\nb", "passed")))
        assert seen(server.chat(after("returncode: 1\nc"))) == "failed: hit (output)"

    def test_the_fewest_changed_outputs(self, serve):
        server = serve(*runs(("a", "b", "near"), ("x", "y", "far")))
        assert seen(server.chat(after("a", "z"))) == "near: hit (output)"

    @pytest.mark.parametrize("other", [{"tools": [{"name": "x"}]}, {"model": "x"}], ids=["tools", "model"])
    def test_the_same_tools_and_model(self, proxied, other):
        server = proxied(
            call([system("a"), TASK], "right", tools=[BASH]),
            call([system("a"), TASK], "wrong", **{"tools": [BASH]} | other),
        )
        assert seen(server.chat([system("b"), TASK], tools=[BASH])) == "right: hit (system)"

    def test_the_same_system_prompt_before_the_same_tools(self, proxied):
        server = proxied(
            call([system("Write."), TASK], "writer"), call([system("Judge."), TASK], "critic", tools=[BASH])
        )
        assert seen(server.chat([system("Write."), TASK], tools=[BASH])) == "writer: hit (tools)"

    def test_the_nearest_system_prompt(self, proxied):
        server = proxied(
            call([system("You write short poems."), TASK], "writer"), call([system("Judge."), TASK], "critic")
        )
        assert seen(server.chat([system("You write long poems."), TASK])) == "writer: hit (system)"

    def test_the_very_same_messages(self, proxied):
        days = [user("What day is 2031-05-06?"), user("What day is 2031-05-07?")]
        server = proxied(*(call([system("At 10:00"), day], day.text[-3:-1]) for day in days), on_repeat="next")
        assert [seen(server.chat([system("At 11:00"), days[0]])) for _ in range(2)] == ["06: hit (system)"] * 2
        assert seen(server.chat([system("At 11:00"), user("What day is 2031-05-08?")])) == "replay_ambiguous: miss"

    def test_a_turn_before_the_end_of_a_recording(self, serve):
        ended = trajectory(TASK, LS, result("c", "ok"))
        assert seen(serve(*runs(("ok", "more")), ended).chat([system("s"), *after("ok")])) == "more: hit"

    def test_a_main_turn_before_a_side_call(self, serve):
        main = trajectory(TASK, turn("main"))
        side = Turn(turn("side").parts, inputs=(TASK,), rewrites=True, side=True)
        assert seen(serve(replace(main, turns=(*main.turns, side))).chat([system("s"), TASK])) == "main: hit"

    @pytest.mark.parametrize("system_text", ["At 10:00", "At 11:00"], ids=["exactly", "loosely"])
    def test_the_same_options(self, proxied, system_text):
        server = proxied(*(call([system("At 10:00"), TASK], str(heat), temperature=heat) for heat in (0, 1)))
        assert seen(server.chat([system(system_text), TASK], temperature=0)).startswith("0: hit")

    def test_else_the_last_one_loaded_and_that_is_drift(self, proxied):
        assert (
            seen(proxied(call([TASK], "first"), call([TASK], "last"), on_repeat="last").chat([TASK]))
            == "last: hit (choice)"
        )


def test_tasks_that_share_a_text_are_ambiguous_unless_pinned_and_inspect_says_so(proxied, tmp_path):
    server = proxied(*(call([TASK], name, Pin(name)) for name in "xy"), on_repeat="next")
    assert seen(server.chat([TASK])) == "replay_ambiguous: miss"
    assert seen(server.chat([TASK], headers={"x-replay-instance": "x"})) == "x: hit"
    with catalog_of(load([tmp_path / "p.jsonl"], LoadReport())) as library:
        assert ["shared text" in str(summary) for summary in summaries(library)] == [True, True]


def test_a_hosts_name_does_not_tell_two_logged_tasks_apart(serve):
    def prompt(host):
        return user(f"Mend it.\nCurrent terminal state:\nroot@{host}:/app#")

    server = serve(*(trajectory(prompt(name), turn(name), instance_id=name, agent="terminus-2") for name in "xy"))
    assert seen(server.chat([prompt("x")])) == "replay_ambiguous: miss"


def test_the_recorder_keeps_attempt_numbers_and_an_attempt_may_have_several_agents(proxied):
    server = proxied(call([TASK], "three", Pin("t", 3)), call([TASK], "one", Pin("t", 1)))
    assert [seen(server.chat([TASK], f"/instances/t/attempts/{n}/chat/completions")) for n in (1, 3)] == [
        "one: hit",
        "three: hit",
    ]
    assert seen(server.chat([TASK], headers={"x-replay-attempt": "3"})) == "three: hit"
    requests = [[system(role), TASK] for role in ("Guard.", "Work.")]
    server = proxied(*(call(request, f"{request[0].text}{n}", Pin("t")) for n in range(2) for request in requests))
    assert [seen(server.chat(r, "/instances/t/attempts/1/chat/completions")) for r in requests] == [
        "Guard.1: hit",
        "Work.1: hit",
    ]


def test_a_miss_shows_the_nearest_recording_and_the_first_difference_but_no_log_does(proxied, caplog):
    texts = "Paint the fence in a light shade of green.", "Water the roses."
    server = proxied(
        *(call([user(text)], "ok", Pin(f"job-{n}")) for n, text in enumerate(texts)), api_key="sk-0123456789"
    )
    server.http.headers["x-api-key"] = "sk-0123456789"
    message = server.chat([user("Paint the fence in a light shade of <b>blue. sk-0123456789")]).json()["error"][
        "message"
    ]
    assert message.splitlines()[1:] == [
        "Nearest recording: 'job-0', turn 0.",
        "At turn 0, a user message differs (task):",
        "  recorded: 'Paint the fence in a light shade of green.'",
        "  request:  'Paint the fence in a light shade of <b>blue. [redacted]'",
    ]
    assert "shade of &lt;b&gt;blue" in server.http.get("/").text
    assert "fence" not in str([vars(record) for record in caplog.records])
    assert "'job-1'" in server.chat([user("?")], headers={"x-replay-instance": "job_1"}).text


def test_the_fixtures_failure_shows_the_difference(tmp_path):
    path = recorded(tmp_path / "r.jsonl", call([system("Answer in English."), TASK], "ok"))
    with (
        pytest.raises(AssertionError, match=r"(?s)drift \(system\).*in English.*in German"),
        replaying(path, strict=True) as service,
    ):
        body = {
            "model": "m",
            "messages": [{"role": "system", "content": "Answer in German."}, {"role": "user", "content": TASK.text}],
        }
        httpx.post(f"{service.base_url}/chat/completions", json=body, trust_env=False)


@pytest.mark.parametrize("repeated", ["nothing", "ids", "replies"])
def test_a_call_reads_as_little_among_many_attempts_as_among_few(serve, monkeypatch, repeated):
    def attempt(number):
        steps = []
        for step in range(12):
            call_id = f"c{number}_{step}" if repeated == "nothing" else "c"
            steps += [turn("", call_id, command=f"{step}" if repeated == "replies" else f"{number}/{step}")]
            steps += [result(call_id, f"output {number}/{step}")]
        return trajectory(TASK, *steps, turn("done"))

    def reads_among(attempts):
        server, reads, read = serve(*map(attempt, range(attempts))), [], Catalog.item
        request = history(attempt(0), 10)
        with monkeypatch.context() as patch:
            patch.setattr(Catalog, "item", lambda *given: reads.append(1) or read(*given))
            for sent in (request, [*request[:-1], replace(request[-1], text="changed")]):
                assert server.chat(sent).headers["x-replay-turn"] == "10"
        return len(reads)

    assert reads_among(80) == reads_among(8)


def test_the_nearest_task_is_found_among_tasks_that_use_the_same_words(serve):
    orders = [" ".join(order) for order in permutations(["copy", "sort", "merge", "print"])]
    server = serve(*(trajectory(user(text), turn("ok"), instance_id=f"t{n}") for n, text in enumerate(orders)))
    assert "Nearest recording: 't7'" in server.chat([user(f"{orders[7]} now")]).json()["error"]["message"]


def test_a_message_that_is_all_injected_is_not_shown_as_the_difference(serve):
    server = serve(trajectory(user("Mend it."), turn("ok"), instance_id="t", agent="claude-code"), strict=True)
    sent = [user("<system-reminder>Be brief.</system-reminder>"), user("Mend it all.")]
    message = server.chat(sent, "/instances/t/chat/completions").json()["error"]["message"]
    assert message.endswith("recorded: 'Mend it.'\n  request:  'Mend it all.'")
