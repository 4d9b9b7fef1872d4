"""`serve --engine`, on a clock that the test moves."""

import re

import anthropic
import openai
import pytest
from fastapi.testclient import TestClient
from raw_client import arrived, raw_request, words
from support import ManualClock, chat_body, history, result, store, task, text_of, trajectory, turn, user, wait_until
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from replay_service import create_app
from replay_service.errors import UserError
from replay_service.pacing.engine_file import EngineSpec
from replay_service.settings import Settings
from replay_service.trajectory import Usage

A, B = [user("# Task: a")], [user("# Task: b")]
FOUR = [trajectory(*task, turn("one two three four", usage=Usage(100, 4))) for task in (A, B)]
RUN = trajectory(*A, turn("go", "c", usage=Usage(1000, 9)), result("c"), turn("done", usage=Usage(1200, 1)))


@pytest.fixture
def engine(tmp_path):
    def write(**keys):
        (path := tmp_path / "engine.toml").write_text(EngineSpec(**{"pool_tokens": 5000, "step_ms": 1, **keys}).text())
        return path

    return write


def await_load(server, running, waiting):
    wait_until(lambda: [server.metric(f"vllm:num_requests_{n}") for n in ("running", "waiting")] == [running, waiting])


@pytest.mark.usefixtures("transport")
def test_a_reply_waits_for_its_place_and_gets_a_token_each_step(serve, engine):
    server = serve(*FOUR, engine=engine(step_ms=4000, max_sequences=1), speed=2, clock=(clock := ManualClock()))
    with raw_request(server, chat_body(A, stream=True)) as first:
        await_load(server, 1, 0)
        with raw_request(server, chat_body(B)) as second:
            await_load(server, 1, 1)
            assert server.metric("vllm:kv_cache_usage_perc", model_name="replay", engine="0") == pytest.approx(0.02)
            for when, expected in [(1.99, ""), (2, "one"), (3.99, ""), (7, " two three"), (8, " four"), (15.99, "")]:
                clock.move_to(when)
                assert (words(arrived(server, first)), arrived(server, second)) == (expected, b"")
            clock.move_to(16)
            assert b"one two three four" in wait_until(lambda: arrived(server, second))
    expected = {
        "request_success_total": 2,
        "prompt_tokens_total": 200,
        "generation_tokens_total": 8,
        "num_preemptions_total": 0,
        "request_prompt_tokens_sum": 200,
        "request_generation_tokens_sum": 8,
        "request_queue_time_seconds_sum": 8,
        "time_to_first_token_seconds_sum": 2 + 10,
        "inter_token_latency_seconds_count": 6,
        "inter_token_latency_seconds_sum": 12,
        "e2e_request_latency_seconds_sum": 8 + 16,
    }
    assert {name: server.metric(f"vllm:{name}") for name in expected} == expected
    assert server.metric("replay_pacing_lag_seconds_sum") == 3  # the second token was due at 4, and the clock said 7


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.usefixtures("transport")
def test_a_client_that_hangs_up_frees_its_place(serve, engine, stream):
    server = serve(*FOUR, engine=engine(step_ms=1000, max_sequences=1), clock=(clock := ManualClock()))
    with raw_request(server, chat_body(A, stream=stream)) as running:
        await_load(server, 1, 0)
        with raw_request(server, chat_body(A, stream=stream)):
            await_load(server, 1, 1)
        await_load(server, 1, 0)
        with raw_request(server, chat_body(B, stream=True)) as patient:
            await_load(server, 1, 1)
            running.close()
            await_load(server, 0, 1)
            clock.move_to(2)
            assert words(arrived(server, patient)) == "one"
    assert server.metric("vllm:request_success_total", finished_reason="abort") >= 2


def test_a_service_that_is_behind_catches_up_in_one_write(serve, engine):
    server = serve(*FOUR, engine=engine(step_ms=1000), clock=(clock := ManualClock()))
    with raw_request(server, chat_body(A, stream=True)) as connection:
        await_load(server, 1, 0)
        clock.move_to(3)
        (chunk,) = re.findall(rb"\r\n[0-9a-f]+\r\n([^\r]+)", arrived(server, connection))
        assert words(chunk) == "one two three"


def test_reasoning_that_the_log_lacks_comes_before_the_first_token(serve, engine):
    thinker = trajectory(*A, turn("one two", usage=Usage(100, 12, reasoning_tokens=10)))
    server = serve(thinker, engine=engine(step_ms=1000), clock=(clock := ManualClock()))
    with raw_request(server, chat_body(A, stream=True)) as connection:
        await_load(server, 1, 0)
        for when, expected in [(10, ""), (11, "one"), (12, " two")]:
            clock.move_to(when)
            assert words(arrived(server, connection)) == expected


def test_a_stall_adds_to_the_engines_times(serve, engine):
    options = {"fault": ("stall=1",), "stall_time": 10_000, "clock": (clock := ManualClock())}
    server = serve(*FOUR, engine=engine(step_ms=1000), **options)
    with raw_request(server, chat_body(A, stream=True)) as connection:
        await_load(server, 1, 0)
        for when, expected in [(1, "one"), (2, " two"), (3, ""), (4, ""), (12.9, ""), (14, " three four")]:
            clock.move_to(when)
            assert words(arrived(server, connection)) == expected


@pytest.mark.parametrize("stream", [True, False])
def test_a_cut_reply_frees_its_place(serve, engine, stream):
    server = serve(*FOUR, engine=engine(), fault=("cut=1",))
    with pytest.raises(Exception, match="peer closed"):
        server.chat(A, stream=stream)
    await_load(server, 0, 0)


@pytest.mark.parametrize("stream", [True, False])
def test_the_bytes_are_those_without_an_engine(serve, engine, stream):
    recorded = task("t")
    servers = serve(recorded, engine=engine(), speed=100), serve(recorded)
    for number in range(3):
        paced, plain = (server.chat(history(recorded, number), stream=stream).content for server in servers)
        assert paced == plain


def test_a_turn_finds_the_one_before_cached_until_the_cache_is_reset(serve, engine):
    server = serve(RUN, engine=engine())

    def hits_of(number):
        before = server.metric("vllm:prefix_cache_hits_total")
        assert text_of(server.chat(history(RUN, number))) == RUN.turns[number].text
        return server.metric("vllm:prefix_cache_hits_total") - before

    assert hits_of(0) == 0
    assert 1000 < hits_of(1) <= 1009
    assert server.http.post("/reset_prefix_cache").status_code == 200
    assert (hits_of(1), hits_of(1)) == (0, 1199)
    assert server.metric("vllm:prefix_cache_queries_total") == 1000 + 3 * 1200


@pytest.mark.parametrize("words", [10, 10_000])
def test_a_prompt_with_no_usage_counts_as_its_tokens(serve, engine, words):
    server = serve(trajectory(asked := user(" word" * words), turn("ok", usage=None)), engine=engine(pool_tokens=10**5))
    assert text_of(server.chat([asked])) == "ok"
    assert server.metric("vllm:prompt_tokens_total") == words


def test_a_request_that_names_the_reply_before_finds_it_cached_too(serve, engine):
    server = serve(RUN, engine=engine())
    first = server.http.post("/v1/responses", json={"model": "m", "input": A[0].text}).json()
    output = {"type": "function_call_output", "call_id": "c", "output": result("c").text}
    server.http.post("/v1/responses", json={"model": "m", "input": [output], "previous_response_id": first["id"]})
    assert server.metric("vllm:prefix_cache_hits_total") > 1000


def test_a_prompt_larger_than_the_pool_gets_the_apis_own_error(serve, engine):
    server, messages = serve(*FOUR, engine=engine(pool_tokens=99)), chat_body(A)["messages"]
    with openai.OpenAI(base_url=server.url, api_key="k") as client, pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="m", messages=messages, stream=True)
    assert raised.value.code == "context_length_exceeded"
    assert "maximum context length is 99 tokens" in raised.value.message
    with (
        anthropic.Anthropic(base_url=server.url, api_key="k") as client,
        pytest.raises(anthropic.BadRequestError, match="prompt is too long: 100 tokens > 99 maximum"),
    ):
        client.messages.create(model="m", messages=messages, max_tokens=9)
    assert [server.metric("replay_requests_total", outcome=name) for name in ("hit", "fault")] == [0, 2]


def test_a_trainers_routes_are_no_misses(serve, engine):
    server = serve(RUN, engine=engine())
    for route, sleeps in [("/update_weights", False), ("/sleep?level=1", True), ("/wake_up", False)]:
        assert server.http.post(route, json={"path": "step-1"}).status_code == 200
        assert server.http.get("/is_sleeping").json() == {"is_sleeping": sleeps}
    assert "--tokenizer" in server.http.post("/tokenize", json={"prompt": "a"}).text
    assert server.metric("replay_misses_total") == 0


@pytest.mark.parametrize("has_engine", [True, False])
def test_a_router_gets_tokens_that_show_which_prompts_share_a_prefix(serve, engine, has_engine):
    server = serve(RUN, engine=engine() if has_engine else None)
    first, second, other = (
        server.chat(messages, "/v1/chat/completions/render").json()["token_ids"] for messages in (A, history(RUN, 1), B)
    )
    assert len(second) > len(first) > 1
    assert (second[: len(first)], set(first) & set(other)) == (first, set())
    assert server.metric("replay_requests_total") == 0


def test_tokenize_and_detokenize(serve, engine, tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    (folder := tmp_path / "tokenizer").mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "<{{ messages[0].content }}>"}'
    )
    post = serve(RUN, engine=engine(), tokenizer=str(folder)).http.post
    for request, text in [({"prompt": "é ."}, "é ."), ({"messages": [{"role": "user", "content": "hi"}]}, "<hi>")]:
        tokens = post("/tokenize", json=request).json()
        assert tokens == {"count": 4, "max_model_len": 5000, "tokens": tokenizer.encode(text).ids, "token_strs": None}
        assert post("/detokenize", json={"tokens": tokens["tokens"]}).json() == {"prompt": text}
    wrong = [("/tokenize", {}), ("/tokenize", {"messages": []}), ("/detokenize", {"tokens": [256]})]
    assert [post(route, json=body).status_code for route, body in wrong] == [400] * 3


def test_it_outlives_the_event_loop_of_a_test_client(engine, tmp_path):
    client = TestClient(create_app(store(tmp_path / "run.jsonl", RUN), engine=engine()))
    for number in range(2):
        assert text_of(client.post("/v1/chat/completions", json=chat_body(history(RUN, number))))


@pytest.mark.parametrize("other", [{"workers": 2}, {"timing": "recorded"}, {"inter_token_time": 1}, {"jitter": 0.1}])
def test_workers_and_another_pace_are_refused(other):
    with pytest.raises(UserError, match="--" + next(iter(other)).replace("_", "-")):
        Settings.of(engine="engine.toml", **other)
