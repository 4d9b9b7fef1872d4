"""Seeded crowds of agents are recorded at once, and replayed in another order and on another day."""

import json
import random
from collections import Counter, defaultdict

import pytest
from msgspec.structs import replace
from support import BASH, chat_body, result, serving, turn, user
from upstreams import answer_with, mock_upstream

from replay_service.catalog.load import LoadReport, load
from replay_service.dialects import chat
from replay_service.trajectory import Message, ToolCall, Turn

TODAY, TOMORROW = "2031-05-06", "2031-05-07"


class Agent:
    """`calls()` yields each request with the reply that the model gives it."""

    def __init__(self, number, draw):
        self.number, self.draw = number, draw
        self.habit = draw.choice(["plain", "plain", "trims", "elides", "delegates", "compacts", "is guarded"])
        self.system = Message("system", f"You are a {self.habit} agent. Today is {TODAY}.")
        self.task = user(f"Mend part {draw.randrange(3)}.")
        self.runs = [[]]  # its own calls, and those of each helper

    def step(self):
        """From so few that runs often share their replies, and every call has the same id."""
        return turn("", "call_0", command=self.draw.choice(["ls", "make"]))

    def call(self, messages, reply, run=0, tools=(BASH,)):
        self.runs[run].append((tuple(messages), reply.as_message()))
        return list(messages), tools, reply

    def calls(self):
        start, steps = [self.system, self.task], []
        if self.habit == "is guarded":
            self.runs.append([])
            yield self.call([Message("system", f"Is this safe? Today is {TODAY}."), self.task], turn("safe"), -1, ())
        for number in range(self.draw.randrange(2, 6)):
            reply = self.step()
            if self.habit == "delegates" and number == 1:
                job = f"Look into {self.number}."
                reply = Turn((ToolCall("call_0", "agent", json.dumps({"prompt": job})),))
            yield self.call([*start, *self.shown(steps)], reply)
            if reply.calls[0].name == "agent":
                self.runs.append([])
                yield self.call([self.system, user(job)], turn(f"Looked into {self.number}."), -1)
            # Runs that hide their past can be told apart only by what they still show.
            output = "ok" if self.habit in ("plain", "is guarded") else f"run {self.number}, step {number}"
            steps += [reply.as_message(), result("call_0", output)]
            if self.habit == "compacts" and number == 1:
                summary = turn(f"Run {self.number} has come as far as step {number}.")
                yield self.call([*start, *steps, user("Summarize this conversation.")], summary)
                start, steps = [self.system, user(f"The history was compacted: {summary.text}")], []
        yield self.call([*start, *self.shown(steps)], turn(self.draw.choice(["Done.", "Gave up."])))

    def shown(self, steps):
        if self.habit == "trims":
            return steps[-4:]
        if self.habit == "elides":
            return [
                replace(m, text="elided") if m.role == "tool" and n < len(steps) - 3 else m for n, m in enumerate(steps)
            ]
        return steps


def ask(server, messages, tools, **fields):
    return server.chat(messages, tools=[{"type": "function", "function": tool} for tool in tools], **fields)


def on_another_day(messages):
    return [replace(message, text=message.text.replace(TODAY, TOMORROW)) for message in messages]


@pytest.fixture(scope="module", params=[1, 2])
def crowd(request, tmp_path_factory):
    draw, path, calls = random.Random(request.param), tmp_path_factory.mktemp("crowd") / "crowd.jsonl", []
    agents = [Agent(number, draw) for number in range(30)]
    running = [agent.calls() for agent in agents]
    with mock_upstream(lambda _: answer_with(calls[-1][2])) as model, serving(upstream=model.url, output=path) as proxy:
        while running:
            agent = draw.choice(running)
            if call := next(agent, None):
                calls.append(call)
                ask(proxy, *call[:2])
            else:
                running.remove(agent)
    return path, agents, draw.sample(calls, len(calls)), draw


def test_the_runs_come_out_as_they_went_in(crowd):
    path, agents, _, _ = crowd
    recorded = list(load([path], LoadReport()))
    kept = Counter(tuple((tuple(request), t.as_message()) for t, request in run.requests()) for run in recorded)
    assert kept == Counter(tuple(run) for agent in agents for run in agent.runs)
    helpers = [run for run in recorded if run.turns[0].text.startswith("Looked")]
    parents = {run.session: run for run in recorded}
    assert helpers
    for helper in helpers:
        assert helper.turns[0].inputs[-1].text in parents[helper.parent_session].turns[1].calls[0].arguments


@pytest.mark.parametrize("day", [list, on_another_day], ids=["the same day", "another day"])
def test_every_request_gets_its_own_replies_each_once(crowd, day):
    path, _, calls, _ = crowd
    wanted, got = defaultdict(Counter), defaultdict(Counter)
    with serving(path, on_repeat="next", strict=True, fresh=["dates"]) as server:
        for messages, tools, reply in calls:
            response = ask(server, day(messages), tools)
            assert response.headers["x-replay-outcome"] == "hit", response.text
            wanted[tuple(messages)][reply.as_message()] += 1
            got[tuple(messages)][chat.read_reply(response.json()).as_message()] += 1
    assert got == wanted
    assert any(len(replies) > 1 for replies in wanted.values())


def test_no_changed_request_is_a_plain_hit(crowd):
    path, _, calls, draw = crowd
    known = {json.dumps(chat_body(messages)) for messages, _, _ in calls}
    with serving(path, on_repeat="next") as server:
        for messages, tools, _ in calls:
            place, changed, fields = draw.randrange(len(messages)), list(messages), {}
            match draw.choice(["text", "text", "drop", "add", "tools", "model"]):
                case "text":
                    changed[place] = replace(messages[place], text=f"{messages[place].text} But not that.")
                case "drop":
                    del changed[place]
                case "add":
                    changed.insert(place + 1, user("And another thing."))
                case "tools":
                    tools = [*tools, {"name": "other"}]
                case "model":
                    fields = {"model": "other"}
            if changed == messages or json.dumps(chat_body(changed)) not in known:
                headers = ask(server, changed, tools, **fields).headers
                assert headers["x-replay-outcome"] in ("miss", "diverged") or "x-replay-drift" in headers, chat_body(
                    changed
                )
