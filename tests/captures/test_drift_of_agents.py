"""Against an agent's own log, another directory or date is no drift, and a real change is."""

import json
from pathlib import Path

import pytest
from support import serving

CAPTURES = Path(__file__).parent


def last_call(agent):
    call = json.loads((CAPTURES / agent / "wire.jsonl").read_text().splitlines()[-1])
    if agent == "pi":  # the capture cuts its prompt as a whole, and the log piece by piece
        events = map(json.loads, (CAPTURES / "pi/log/events.jsonl").read_text().splitlines())
        sections = next(event["message"]["sections"] for event in events if event["type"] == "message_end")
        call["body"]["messages"][0]["content"] = "\n\n".join(sections.values())
    return call


@pytest.mark.parametrize(
    ("agent", "system_words", "logs_tools"),
    [
        ("pi", "You are a coding", True),
        ("mini-swe-agent", "You are a helpful", False),
        ("codex", "You are a coding", False),
        ("claude-code", "You are an agent", True),
    ],
)
def test_only_a_real_change_is_drift(agent, system_words, logs_tools):
    call = last_call(agent)
    body, without_tools = json.dumps(call["body"]), json.dumps({**call["body"], "tools": []})

    def drift(changed):
        assert changed != body
        reply = service.http.post(call["path"], content=changed, headers=call["headers"])
        outcome = reply.headers["x-replay-outcome"]
        return reply.headers.get("x-replay-drift") if outcome == "hit" else outcome

    with serving(CAPTURES / agent / "log") as service:
        assert drift(body.replace("/home/user", "/srv/other").replace("2026-12-25", "2027-01-02") + " ") is None
        assert drift(body.replace(system_words, "You are no")) == "system"
        assert drift(body.replace("gives 3, not 2.5", "gives 4, not 2.5")) == ("task" if "# Task:" in body else "miss")
        assert drift(body.replace("ordered = sorted(values)", "ordered = list(values)", 1)) == "output"
        assert drift(without_tools) == ("tools" if logs_tools else None)
