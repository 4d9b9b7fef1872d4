"""Whatever a provider adds to its replies, the official SDKs read the same from the replay as from the live call."""

import os
import re
from itertools import product

import anthropic
import openai
import pytest
from google.genai import errors as google_errors
from novel_replies import Provider
from sdk_readers import Sdks
from support import serving
from upstreams import call, mock_upstream

from replay_service.dialects import DIALECTS

APIS = [dialect.name for dialect in DIALECTS]
SEEDS = range(int(os.environ.get("REPLY_SEEDS", 3)))
CASES = list(product(APIS, SEEDS, [False, True]))


def prompt_of(api, seed, recorded_stream):
    return f"{api} {seed} {recorded_stream}"


def provider(seen):
    api, seed = re.search(rf"({'|'.join(APIS)}) (\d+) ", seen.body.decode()).groups()
    return Provider(int(seed)).answer(api, seen.json().get("stream") or "stream" in seen.path)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    output = tmp_path_factory.mktemp("whole") / "recording.jsonl"
    with mock_upstream(provider) as upstream:
        with serving(upstream=upstream.url, output=output) as proxy:
            for api, seed, stream in CASES:
                call(proxy, api, prompt_of(api, seed, stream), stream).raise_for_status()
        with serving(output) as replay, Sdks(upstream.url) as live_sdks, Sdks(replay.url) as replay_sdks:
            yield replay, live_sdks, replay_sdks


@pytest.mark.parametrize(("api", "recorded_stream"), list(product(APIS, [False, True])))
def test_the_sdk_reads_what_it_read_live_in_either_streaming_mode(servers, api, recorded_stream):
    _, live, replay = servers
    for seed, stream in product(SEEDS, [False, True]):
        prompt = prompt_of(api, seed, recorded_stream)
        (wanted, wanted_events), (got, events) = live.read(api, prompt, stream), replay.read(api, prompt, stream)
        assert got == wanted, (seed, stream)
        assert events == (wanted_events if recorded_stream else [])


@pytest.mark.parametrize("api", APIS)
def test_what_the_sdk_passes_over_is_sent_too(servers, api):
    for seed, stream in product(SEEDS, [False, True]):
        live = b"".join(Provider(seed).answer(api, stream).chunks)
        replayed = call(servers[0], api, prompt_of(api, seed, stream), stream).content
        assert set(re.findall(rb"mark\d+\.", replayed)) == set(re.findall(rb"mark\d+\.", live)) != set()


def text_and_calls(api, reply):
    if api == "chat":
        message = reply["choices"][0]["message"]
        return message.get("content") or "", len(message.get("tool_calls", ()))
    if api == "responses":
        blocks = [block for item in reply["output"] for block in item.get("content", ())]
        return "".join(b["text"] for b in blocks), sum(item["type"] == "function_call" for item in reply["output"])
    blocks = reply["content"] if api == "messages" else reply["candidates"][0]["content"]
    text = "".join(block.get("text", "") for block in blocks if not block.get("thought"))
    return text, sum("input" in block or "function_call" in block for block in blocks)


@pytest.mark.parametrize(("api", "other"), [pair for pair in product(APIS, APIS) if pair[0] != pair[1]])
def test_another_api_gets_the_text_and_calls_or_a_counted_miss(servers, api, other):
    server, live, replay = servers
    for seed in SEEDS:
        stream = bool(seed % 2)
        prompt, source = prompt_of(api, seed, not stream), Provider(seed)
        must_pause = "pause_turn" in str(getattr(source, api)()) and other != "responses"
        if must_pause or ("novel" in source.kinds and api != "chat"):  # Chat has no items, only fields
            before = server.metric("replay_misses_total", reason="unsupported")
            with pytest.raises((openai.APIStatusError, anthropic.APIStatusError, google_errors.ClientError)):
                replay.read(other, prompt, stream)
            assert server.metric("replay_misses_total", reason="unsupported") == before + 1
        else:
            wanted = text_and_calls(api, live.read(api, prompt, False)[0])
            assert text_and_calls(other, replay.read(other, prompt, stream)[0]) == wanted
