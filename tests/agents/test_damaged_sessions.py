"""Each line of each agent's session is damaged in turn. What is then served must be the start of the sound run."""

import json

import pytest
from log_samples import (
    ANSWER,
    GEMINI_HEADER,
    RAW,
    TASK,
    claude,
    claude_call,
    claude_reply,
    claude_result,
    claude_user,
    codex_event,
    codex_item,
    codex_say,
    codex_start,
    gemini_say,
    jsonl,
    pi_events,
    pi_reply,
    pi_result,
    pi_session,
    qwen_say,
    read,
    sdk_call,
    sdk_result,
    sdk_run,
    user,
)

from replay_service.errors import UserError
from replay_service.files.salvage import Damage, pieces_of

REPLIES = [("Building.", ["c1"]), ("Both.", ["c2", "c3"]), (ANSWER, []), ("!", [])]


def _claude_lines():
    lines = [claude_user(TASK)]
    for number, (text, calls) in enumerate(REPLIES):
        lines += [claude_reply(f"m{number}", block) for block in (text, *map(claude_call, calls))]
        lines += [claude_result(call) for call in calls] or [claude_user("?")]
    return lines[:-1]


def _printed():
    events = [{"type": "system", "subtype": "init", "tools": []}, *_claude_lines()[1:], {"type": "result"}]
    return [{**event, "session_id": "s1", "parent_tool_use_id": None} for event in events]


def _pi_messages():
    messages = [user(TASK)]
    for number, (text, calls) in enumerate(REPLIES):
        messages += [pi_reply(text, *calls, at=number + 1), *(list(map(pi_result, calls)) or [user("?")])]
    return messages[:-1]


def _codex():
    lines = codex_start()[:3]
    for text, calls in REPLIES:
        lines += [codex_event("agent_message", message=text), codex_say("assistant", text)]
        lines += [codex_item("function_call", call_id=call, name="bash", arguments=RAW) for call in calls]
        results = [codex_item("function_call_output", call_id=call, output="ok") for call in calls]
        lines += results or [codex_event("task_complete"), codex_say("user", "?")]
    return lines[:-1]


def _gemini_parts(kind, calls):
    return [{kind: {"id": call, "name": "bash"}} for call in calls]


def _gemini():
    lines = [GEMINI_HEADER, gemini_say("user", TASK, id="task")]
    for text, calls in REPLIES:
        reply = gemini_say("gemini", text, id=text, timestamp="")
        lines += [reply, {"$set": {"lastUpdated": "now", "summary": "x" * 40}}]
        lines += [{**reply, "toolCalls": [{"id": call, "name": "bash"} for call in calls]}] if calls else []
        lines.append(gemini_say("user", _gemini_parts("functionResponse", calls) or "?", id=f"u{len(lines)}"))
    return lines[:-1]


def _qwen():
    lines = [qwen_say("user", TASK)]
    for text, calls in REPLIES:
        lines.append(qwen_say("assistant", text, *_gemini_parts("functionCall", calls)))
        results = [qwen_say("tool_result", part) for part in _gemini_parts("functionResponse", calls)]
        lines += results or [qwen_say("user", "?")]
    return claude(lines[:-1])


SESSIONS = {
    "claude-code": claude(_claude_lines()),
    "claude-code-stream": _printed(),
    "codex": _codex(),
    "gemini-cli": _gemini(),
    "pi-events": pi_events(_pi_messages(), deltas=()),
    "pi-v1": [{"type": "session", "id": "s1"}, *({"type": "message", "message": item} for item in _pi_messages())],
    "pi-v3": pi_session(_pi_messages()),
    "qwen-code": _qwen(),
}
DAMAGES = {
    "cut early": lambda line: line[:4] + b"\n",
    "cut late": lambda line: line[:-6] + b"\n",
    "spliced": lambda line: line[: len(line) // 2],
    "spliced where a value is due": lambda line: line[: line.index(b":") + 1],
    "garbled": lambda line: line[:9] + b'\0\xff"' + line[12:],
}


def _served(tmp_path, lines):
    (path := tmp_path / "log.jsonl").write_bytes(b"".join(lines))
    try:
        runs, report = read(path)
    except UserError:
        return [], ["nothing to serve"]
    return [(turn.text, [call.id for call in turn.calls]) for run in runs for turn in run.turns], report.warnings


def _lines(agent):
    return jsonl(SESSIONS[agent]).encode().splitlines(keepends=True)


@pytest.mark.parametrize("agent", SESSIONS)
def test_no_damaged_line_changes_a_served_reply(tmp_path, agent):
    lines = _lines(agent)
    assert _served(tmp_path, lines) == (REPLIES, [])
    for number, line in enumerate(lines):
        for name, damage in DAMAGES.items():
            served, warnings = _served(tmp_path, [*lines[:number], damage(line), *lines[number + 1 :]])
            assert (served, bool(warnings)) == (REPLIES[: len(served)], True), f"line {number + 1}, {name}"


@pytest.mark.parametrize("agent", SESSIONS)
def test_a_cut_reply_ends_the_run_and_a_cut_result_costs_only_itself(tmp_path, agent):
    lines = _lines(agent)

    def with_last_cut(mark):
        number = max(n for n, line in enumerate(lines) if mark(line) and b"agent_end" not in line)
        return _served(tmp_path, [*lines[:number], lines[number].rstrip(b"}]\n") + b"\n", *lines[number + 1 :]])

    served, warnings = with_last_cut(lambda line: b"Both." in line)
    assert (served, "the run ends before that reply" in warnings[-1]) == (REPLIES[:1], True)
    assert with_last_cut(lambda line: b'"c1"' in line)[0] == REPLIES


@pytest.mark.parametrize("agent", SESSIONS)
def test_a_note_that_ran_into_any_line_costs_nothing(tmp_path, agent):
    lines = _lines(agent)
    for number in range(len(lines)):
        spliced = [*lines[:number], b'{"type": "note", "text": "a ', *lines[number:]]
        assert _served(tmp_path, spliced)[0] == REPLIES, f"line {number + 1}"


@pytest.mark.parametrize("agent", ["claude-code", "claude-code-stream", "codex", "pi-v1", "pi-v3", "qwen-code"])
def test_a_reply_in_an_unknown_kind_of_line_ends_the_run(tmp_path, agent):
    records = [
        {**record, "type": "new"} if '"text": "Both."' in jsonl([record]) else record for record in SESSIONS[agent]
    ]
    served, warnings = _served(tmp_path, [jsonl(records).encode()])
    assert (served, "the run ends before that reply" in warnings[0]) == (REPLIES[:1], True)


@pytest.mark.parametrize("agent", SESSIONS)
def test_lines_that_end_in_carriage_returns_lose_nothing(tmp_path, agent):
    assert _served(tmp_path, [line.replace(b"\n", b"\r") for line in _lines(agent)]) == (REPLIES, [])


@pytest.mark.parametrize("agent", ["claude-code", "claude-code-stream", "codex", "gemini-cli"])
def test_a_reply_whose_last_line_is_torn_is_not_served(tmp_path, agent):
    lines = _lines(agent)
    number = next(n for n, line in enumerate(lines) if b'"c3"' in line)
    assert _served(tmp_path, [*lines[:number], lines[number][:30]])[0] == REPLIES[:1]


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize(("torn", "replies"), [(sdk_call("c3", response="r2"), 1), (sdk_result("c2"), 2)])
def test_a_torn_openhands_event_takes_its_reply_with_it(tmp_path, as_folder, torn, replies):
    events = [*sdk_run()[:3], sdk_call("c2", "Both.", "r2")]
    lines = [*jsonl(events).splitlines(keepends=True), json.dumps(torn)[:70]]
    for number, text in enumerate(lines if as_folder else ["".join(lines)]):
        (tmp_path / (f"event-{number}.json" if as_folder else "events.jsonl")).write_text(text, encoding="utf-8")
    (run,), _ = read(tmp_path)
    assert [turn.text for turn in run.turns] == ["Building.", "Both."][:replies]


@pytest.mark.parametrize(
    ("line", "pieces"),
    [
        ('{"a": 1}{"b": 2}', [{"a": 1}, {"b": 2}]),
        ('{"a": 1}{"b": [2, {"c": "x", "d', [{"a": 1}, Damage({"b": [2, {"c": "x"}]}, False)]),
        ('{"a": 1, "b": "so, {"c": 2}', [Damage({"a": 1}, False), {"c": 2}]),
        ('{"a": 1, "b": {"c": 2}', [Damage({}, True)]),
        ('{"a": 1, "b": "\0\0', [Damage({}, True)]),
        ("Killed", [Damage({}, False)]),
    ],
)
def test_what_is_left_of_a_line(line, pieces):
    with pytest.raises(json.JSONDecodeError):
        json.loads(line)
    assert list(pieces_of(line.encode())) == pieces
