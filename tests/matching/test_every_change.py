"""Seeded runs in all four APIs: no change to a request goes unnoticed, and no other spelling of one is noticed."""

import copy
import json
import random

import pytest
from support import serving
from upstreams import answer_with, mock_upstream

from replay_service.dialects import chat, gemini, messages, responses
from replay_service.trajectory import Text, ToolCall, Turn

WORDS = [
    "xs[10:20]",
    "rm -rf ./build",
    "2031-05-06",
    "/tmp/run7/a.py",
    "call_api_v1",
    "naïve",
    "12:18",
    "ok",
    "the",
    "summary",
]
SCHEMA = {"type": "object", "properties": {"command": {"type": "string", "maxLength": 80}}, "required": ["command"]}
MARK = {"type": "ephemeral", "ttl": "1h"}
IDS = {"id", "call_id", "tool_call_id", "tool_use_id"}
IN_A_LOG = {"content", "text", "arguments", "output", "command"}
GONE = object()


def words(draw):
    return " ".join(["say", *draw.choices(WORDS, k=4), f"n{draw.randrange(10**6)}"])


class Run:
    def __init__(self, draw):
        self.system, self.task = words(draw), words(draw)
        self.steps = [(words(draw), f"c{n}", {"command": words(draw)}, words(draw), words(draw)) for n in range(3)]

    def reply(self, turn):
        if turn == len(self.steps):
            return Turn((Text("Done."),))
        text, call_id, arguments, _, _ = self.steps[turn]
        return Turn((Text(text), ToolCall(call_id, "bash", json.dumps(arguments))), "tool_calls")


def as_chat(run, turn):
    history = [{"role": "developer", "content": run.system}, {"role": "user", "content": run.task, "name": "ann"}]
    for text, call_id, arguments, output, thought in run.steps[:turn]:
        call = {"id": call_id, "type": "function", "function": {"name": "bash", "arguments": json.dumps(arguments)}}
        history.append({"role": "assistant", "content": text, "tool_calls": [call], "reasoning_content": thought})
        history.append({"role": "tool", "tool_call_id": call_id, "content": output})
    tools = [
        {"type": "function", "function": {"name": name, "parameters": SCHEMA, "strict": True}}
        for name in ("bash", "sh")
    ]
    return {
        "model": "m",
        "messages": history,
        "tools": tools,
        "tool_choice": "auto",
        "temperature": 0.5,
        "stop": ["END"],
    }


def as_messages(run, turn):
    history = [{"role": "user", "content": [{"type": "text", "text": run.task}]}]
    for text, call_id, arguments, output, thought in run.steps[:turn]:
        blocks = [{"type": "thinking", "thinking": thought, "signature": "s1"}, {"type": "text", "text": text}]
        history.append(
            {
                "role": "assistant",
                "content": [*blocks, {"type": "tool_use", "id": call_id, "name": "bash", "input": arguments}],
            }
        )
        history.append(
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": call_id, "content": output, "is_error": False}],
            }
        )
    history[-1]["content"][0]["cache_control"] = MARK  # it moves on with each call
    server = {"type": "url", "url": "https://tools.example/mcp", "authorization_token": "abc123"}
    system, tools = (
        [{"type": "text", "text": run.system, "cache_control": MARK}],
        [{"name": "bash", "input_schema": SCHEMA}],
    )
    return {
        "model": "m",
        "system": system,
        "messages": history,
        "tools": tools,
        "max_tokens": 9,
        "mcp_servers": [server],
    }


def as_responses(run, turn):
    history = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": run.task}]}]
    for text, call_id, arguments, output, thought in run.steps[:turn]:
        history += [
            {
                "type": "reasoning",
                "id": "rs",
                "summary": [{"type": "summary_text", "text": thought}],
                "encrypted_content": "e1",
            },
            {
                "type": "message",
                "role": "assistant",
                "phase": "commentary",
                "content": [{"type": "output_text", "text": text}],
            },
            {
                "type": "function_call",
                "call_id": call_id,
                "name": "bash",
                "arguments": json.dumps(arguments),
                "status": "completed",
            },
            {"type": "function_call_output", "call_id": call_id, "output": output},
        ]
    tools = [
        {"type": "function", "name": "bash", "parameters": SCHEMA},
        {"type": "web_search", "search_context_size": "low"},
    ]
    return {"model": "m", "instructions": run.system, "input": history, "tools": tools, "reasoning": {"effort": "low"}}


def as_gemini(run, turn):
    history = [{"role": "user", "parts": [{"text": run.task}]}]
    for text, call_id, arguments, output, thought in run.steps[:turn]:
        call = {"functionCall": {"id": call_id, "name": "bash", "args": arguments}, "thoughtSignature": "c2ln"}
        history.append({"role": "model", "parts": [{"text": thought, "thought": True}, {"text": text}, call]})
        history.append(
            {
                "role": "user",
                "parts": [{"functionResponse": {"id": call_id, "name": "bash", "response": {"output": output}}}],
            }
        )
    tools = [{"functionDeclarations": [{"name": "bash", "description": "Runs it.", "parameters": SCHEMA}]}]
    return {
        "systemInstruction": {"parts": [{"text": run.system}]},
        "contents": history,
        "tools": tools,
        "generationConfig": {"topK": 3},
    }


APIS = {
    "chat": (chat, "/v1/chat/completions", as_chat),
    "messages": (messages, "/v1/messages", as_messages),
    "responses": (responses, "/v1/responses", as_responses),
    "gemini": (gemini, "/v1beta/models/m:generateContent", as_gemini),
}


def edits(value, path=()):
    """Each place, with what to put there."""
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            if step not in IDS:
                yield from edits(item, (*path, step))
                if item and step not in ("type", "role", "model"):  # without these, an API takes the usual value
                    yield (*path, step), GONE
    elif isinstance(value, str):
        yield from (
            (path, new)
            for new in (value + "x", value.replace("a", "a ", 1), value.replace("1", "7", 1))
            if new != value
        )
    else:
        yield path, not value if isinstance(value, bool) else value + 1


def edited(body, path, new):
    holder = body = copy.deepcopy(body)
    for step in path[:-1]:
        holder = holder[step]
    if new is GONE:
        del holder[path[-1]]
    else:
        holder[path[-1]] = new
    return body


def respelled(value, name=""):
    """Other key orders, call ids and spacing of arguments, and null for what is absent."""
    if isinstance(value, dict):
        fields = {inner: respelled(item, inner) for inner, item in reversed(value.items())}
        return fields | ({"unset": None} if "role" in value else {})
    if isinstance(value, list):
        return [respelled(item) for item in value]
    return f"new_{value}" if name in IDS else json.dumps(json.loads(value), indent=1) if name == "arguments" else value


def is_noticed(response):
    assert response.status_code < 500, response.text
    return (
        response.status_code != 200
        or response.headers["x-replay-outcome"] == "diverged"
        or "x-replay-drift" in response.headers
    )


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("source", ["recording", "log"])
def test_every_change_is_noticed_and_no_spelling_is(tmp_path, api, source):
    (module, route, body_of), draw, path = APIS[api], random.Random(f"{api}/{source}"), tmp_path / "runs.jsonl"
    runs = [Run(draw) for _ in range(2)]
    calls = [
        (f"/instances/r{n}{route}", body_of(run, turn), run.reply(turn))
        for n, run in enumerate(runs)
        for turn in range(4)
    ]
    if source == "recording":
        replies = (reply for _, _, reply in calls)
        with (
            mock_upstream(lambda _: answer_with(next(replies), dialect=module.DIALECT)) as model,
            serving(upstream=model.url, output=path) as proxy,
        ):
            assert all(proxy.http.post(url, json=body).is_success for url, body, _ in calls)
    else:
        rows = ([*as_chat(run, 3)["messages"], {"role": "assistant", "content": "Done."}] for run in runs)
        path.write_text(
            "".join(json.dumps({"instance_id": f"r{n}", "messages": row}) + "\n" for n, row in enumerate(rows))
        )
    with serving(path) as server:
        for url, body, _ in calls:
            assert not is_noticed(server.http.post(url, json=body))
            again = server.http.post(
                url, json=respelled(body) | {"user": "ann", "metadata": {"try": "2"}, "seed": None}
            )
            assert not is_noticed(again), server.http.get("/incidents").text
        url, body, _ = calls[2]
        changes = list(edits(body))
        if source == "log":  # it holds no tools, options or reasoning
            changes = [(place, new) for place, new in changes if is_in_a_log(body, place)]
        unnoticed = [
            place for place, new in changes if not is_noticed(server.http.post(url, json=edited(body, place, new)))
        ]
    assert len(changes) > 25
    assert unnoticed == []


def is_in_a_log(body, place):
    if place[0] not in ("messages", "input", "contents", "system", "instructions", "systemInstruction"):
        return False
    value, is_reasoning = body, False
    for step in place:
        value = value[step]
        is_reasoning |= isinstance(value, dict) and (
            value.get("type") in ("thinking", "reasoning") or "thought" in value
        )
    return not is_reasoning and (place[-1] in IN_A_LOG or isinstance(place[-1], int))
