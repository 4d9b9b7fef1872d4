"""The official SDKs, with strict validation, get the recorded turn over each API, streamed and not."""

import asyncio
import json

import anthropic
import openai
import pytest
from support import events_of, serving, store, trajectory, user

from replay_service.trajectory import Reasoning, Text, ToolCall, Turn, Usage

pytestmark = pytest.mark.usefixtures("transport")
TEXT = "Voilà 🛠️ 修复\u2028done\x85"
RAW = '{"command":   "ls # 列出 🐛"}'
USAGE = Usage(1000, 50, 600, 30, 7)
FULL = Turn(
    (Reasoning("think 思考", "sig"), Text(TEXT), ToolCall("c1", "bash", RAW), ToolCall("c2", "read", "{}")),
    "tool_calls",
    USAGE,
)
TURNS = {
    "full": FULL,
    "cut": Turn((Text("half a sen"),), "length", USAGE),
    "patch": Turn((ToolCall("c1", "apply_patch", "*** Begin Patch", freeform=True),), "tool_calls"),
    "broken": Turn((ToolCall("c1", "bash", '{"command": "l'),), "tool_calls"),
    "redacted": Turn((Reasoning("", "opaque", redacted=True), Text("hi"))),
    "surrogate": Turn((Text("cut \ud83d here"), ToolCall("c1", "bash", '{"a": "\\ud83d"}')), "tool_calls"),
    "empty": Turn(()),
}


@pytest.fixture(scope="module", params=[0, 1e-6], ids=["at once", "paced"])
def server(request, tmp_path_factory, transport):
    recordings = [trajectory(user(f"# Task: {name}"), turn, model="recorded") for name, turn in TURNS.items()]
    recordings.append(trajectory(user("# Task: two"), FULL, user("go on"), Turn((Text("second"),))))
    path = store(tmp_path_factory.mktemp("sdk") / "store.jsonl", *recordings)
    with serving(path, inter_token_time=request.param * 1000) as served:
        yield served


@pytest.fixture(scope="module")
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="x", _strict_response_validation=True) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="x", _strict_response_validation=True) as client:
        yield client


def ask(name):
    return {"model": "m", "messages": [{"role": "user", "content": f"# Task: {name}"}]}


def chat_fields(completion):
    message, usage = completion.choices[0].message, completion.usage
    return {
        "text": message.content,
        "reasoning": message.reasoning_content,
        "calls": [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls],
        "finish": completion.choices[0].finish_reason,
        "usage": (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens),
        "details": (usage.prompt_tokens_details.cached_tokens, usage.completion_tokens_details.reasoning_tokens),
    }


CHAT_FIELDS = {
    "text": TEXT,
    "reasoning": "think 思考",
    "calls": [("c1", "bash", RAW), ("c2", "read", "{}")],
    "finish": "tool_calls",
    "usage": (1000, 50, 1050),
    "details": (600, 7),
}


def test_chat_is_the_recorded_turn_streamed_and_not(gpt):
    with gpt.chat.completions.stream(**ask("full"), stream_options={"include_usage": True}) as stream:
        assert chat_fields(stream.get_final_completion()) == CHAT_FIELDS
    assert chat_fields(gpt.chat.completions.create(**ask("full"))) == CHAT_FIELDS


def test_chat_streams_usage_only_when_asked(gpt):
    assert not any(chunk.usage for chunk in gpt.chat.completions.create(**ask("full"), stream=True))
    *body, last = gpt.chat.completions.create(**ask("full"), stream=True, stream_options={"include_usage": True})
    assert not any(chunk.usage for chunk in body)
    assert (last.choices, last.usage.total_tokens) == ([], 1050)


def test_no_event_is_empty_or_holds_a_raw_line_separator(server):
    body = server.chat([user("# Task: full")], stream=True).content
    assert len(body.decode().splitlines()) == body.count(b"\n")
    deltas = [event["choices"][0]["delta"] for event in events_of(body)][1:-1]
    assert all(delta.get("content") or delta.get("reasoning_content") or delta["tool_calls"] for delta in deltas)


def test_length_stays_length_on_every_api(gpt, claude):
    assert gpt.chat.completions.create(**ask("cut")).choices[0].finish_reason == "length"
    assert list(gpt.chat.completions.create(**ask("cut"), stream=True))[-1].choices[0].finish_reason == "length"
    assert gpt.responses.create(model="m", input="# Task: cut").incomplete_details.reason == "max_output_tokens"
    assert list(gpt.responses.create(model="m", input="# Task: cut", stream=True))[-1].type == "response.incomplete"
    assert claude.messages.create(**ask("cut"), max_tokens=1).stop_reason == "max_tokens"


def without_helper_fields(value):
    if isinstance(value, dict):
        return {k: without_helper_fields(v) for k, v in value.items() if v is not None and not k.startswith("parsed")}
    return [without_helper_fields(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("name", ["full", "patch", "broken", "redacted", "empty"])
def test_responses_stream_equals_the_plain_reply(gpt, name):
    plain = gpt.responses.create(model="m", input=f"# Task: {name}")
    with gpt.responses.stream(model="m", input=f"# Task: {name}") as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert without_helper_fields(streamed.model_dump(warnings=False)) == without_helper_fields(plain.model_dump())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == plain.output_text


def test_responses_carries_reasoning_calls_and_usage(gpt):
    response = gpt.responses.create(model="m", input="# Task: full")
    reasoning, _, call, _ = response.output
    assert (reasoning.summary[0].text, reasoning.encrypted_content) == ("think 思考", "sig")
    assert (response.output_text, call.call_id, call.arguments) == (TEXT, "c1", RAW)
    usage = response.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.total_tokens) == (1000, 600, 1050)
    (patch,) = gpt.responses.create(model="m", input="# Task: patch").output
    assert (patch.type, patch.input) == ("custom_tool_call", "*** Begin Patch")


def test_previous_response_id_works_on_a_server_that_never_saw_it(gpt, serve):
    recorded = trajectory(user("# Task: two"), FULL, user("go on"), Turn((Text("second"),)))
    first = gpt.responses.create(model="m", input="# Task: two")
    with openai.OpenAI(base_url=serve(recorded).url, api_key="x") as replica:
        assert replica.responses.create(model="m", input="go on", previous_response_id=first.id).output_text == "second"
        with pytest.raises(openai.BadRequestError, match="names no recorded reply"):
            replica.responses.create(model="m", input="go on", previous_response_id="resp_other")


@pytest.mark.parametrize("name", TURNS)
def test_messages_stream_equals_the_plain_reply(claude, name):
    plain = claude.messages.create(**ask(name), max_tokens=1)
    with claude.messages.stream(**ask(name), max_tokens=1) as stream:
        streamed = stream.get_final_message()
    assert without_helper_fields(streamed.model_dump(warnings=False)) == without_helper_fields(plain.model_dump())


def test_messages_maps_usage_and_keeps_the_signature(claude):
    message = claude.messages.create(**ask("full"), max_tokens=1)
    thinking, text, call, _ = message.content
    assert (thinking.thinking, thinking.signature, text.text, call.input) == (
        "think 思考",
        "sig",
        TEXT,
        json.loads(RAW),
    )
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (370, 600, 30)
    assert (usage.output_tokens, message.stop_reason) == (50, "tool_use")


def test_arguments_that_an_api_cannot_carry_are_wrapped(gpt, claude):
    assert claude.messages.create(**ask("broken"), max_tokens=1).content[0].input == {"INVALID_JSON": '{"command": "l'}
    call = gpt.chat.completions.create(**ask("patch")).choices[0].message.tool_calls[0]
    assert json.loads(call.function.arguments) == {"input": "*** Begin Patch"}


def test_a_recorded_lone_surrogate_is_served(server):
    assert server.chat([user("# Task: surrogate")]).json()["choices"][0]["message"]["content"] == "cut \ud83d here"
    events = events_of(server.chat([user("# Task: surrogate")], stream=True).content)
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == "cut \ud83d here"


def test_count_tokens_is_the_recorded_count_or_an_estimate_and_never_a_miss(server, claude):
    before = server.metric("replay_misses_total")
    assert claude.messages.count_tokens(**ask("full")).input_tokens == 1000
    assert (
        claude.messages.count_tokens(model="m", messages=[{"role": "user", "content": "x" * 400}]).input_tokens == 100
    )
    assert server.metric("replay_misses_total") == before


def test_models_lists_the_recorded_ones(gpt, claude):
    assert [model.id for model in gpt.models.list()] == ["recorded"]
    assert [model.id for model in claude.models.list()] == ["recorded"]


def test_a_miss_is_each_apis_own_error_and_is_not_retried(server, gpt, claude):
    before = server.metric("replay_misses_total", reason="unknown_task")
    with pytest.raises(openai.NotFoundError, match=r"unknown_task.*nobody.*turn 0"):
        gpt.chat.completions.create(**ask("nobody"))
    with pytest.raises(openai.BadRequestError, match="unknown_task"):
        gpt.responses.create(model="m", input="# Task: nobody")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(**ask("nobody"), max_tokens=1)
    assert server.metric("replay_misses_total", reason="unknown_task") == before + 3


@pytest.fixture
def current_loop():
    """Without one, LiteLLM makes its own and leaves it open, which fails whichever test collects it."""
    with asyncio.Runner():
        yield


@pytest.mark.usefixtures("current_loop")
@pytest.mark.filterwarnings("ignore")  # LiteLLM's own
@pytest.mark.parametrize(("model", "suffix"), [("openai/m", "/v1"), ("anthropic/m", ""), ("openai/responses/m", "/v1")])
def test_litellm_gets_the_same_reply_streamed_and_not(server, model, suffix):
    import litellm

    def fields(reply):
        message = reply.choices[0].message
        calls = [(call.id, call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        return message.content, calls, reply.usage.prompt_tokens, reply.usage.completion_tokens

    request = {**ask("full"), "model": model, "api_base": server.url + suffix, "api_key": "x"}
    chunks = list(litellm.completion(**request, stream=True, stream_options={"include_usage": True}))
    expected = TEXT, [("c1", "bash", json.loads(RAW)), ("c2", "read", {})], 1000, 50
    assert fields(litellm.stream_chunk_builder(chunks)) == expected
    assert fields(litellm.completion(**request)) == expected
