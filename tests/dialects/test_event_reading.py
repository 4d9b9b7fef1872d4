"""The quick ways in which a stream is read give what the plain way gives."""

import itertools
import json
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import turn
from upstreams import answer_with

from replay_service.dialects import DIALECTS, chat
from replay_service.dialects.base import without
from replay_service.dialects.sse import EventReader, SentEvent
from replay_service.dialects.wire import events_in, of_events, of_runs
from replay_service.recorder.redaction import joined_texts
from replay_service.recorder.replies import ReplyReader
from replay_service.recorder.stream import StreamLog, condensed
from replay_service.recorder.template import EventTemplate

# Each has a gap for a text, and some for another value.
SHAPES = {
    "chat": [
        '{"id":"a","choices":[{"index":0,"delta":{"content":%s},"logprobs":null}]}',
        '{"id": "a", "choices": [{"delta": {"role": "assistant", "content": %s}}], "obfuscation": %s}',
        '{"id":"a","choices":[{"delta":{"content":%s,"reasoning":"r"}}]}',
        '{"id":"a","choices":[{"delta":{"content":%s},"token_ids":[7]}]}',
        '{"content":"x","choices":[{"delta":{"content":%s},"other":%s}]}',
        '{"choices":[{"delta":{"tool_calls":[{"index":0,"function":{"arguments":%s}}]}}]}',
        '{"choices":[{"delta":{"tool_calls":[{"function":{"name":"f","arguments":%s}}]}}]}',
    ],
    "messages": [
        '{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":%s}}',
        '{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":%s,"note":"n"}}',
    ],
    "gemini": [
        '{"candidates":[{"content":{"role":"model","parts":[{"text":%s}]}}]}',
        '{"candidates":[{"content":{"parts":[{"text":%s,"thoughtSignature":null}]}}]}',
    ],
}
OPENING = {"messages": ['{"type":"content_block_start","index":0,"content_block":{"type":"text"}}']}
CLOSING = {
    "chat": "[DONE]",
    "messages": '{"type":"message_stop"}',
    "gemini": '{"candidates":[{"finishReason":"STOP"}]}',
}
TEXTS = ['"a"', '"é\\n"', '""', '"{}"', '"\\"}}], \\"obfuscation\\": "']
ODD_VALUES = ["null", '"a","more":"b"', "NaN", '"\\ud83d"', '"a"\n', '"a"\n\ndata: "b"', ""]


def random_stream(api, rng):
    events = list(OPENING.get(api, ()))
    for shape in rng.choices(SHAPES[api], k=3):
        for _ in range(rng.randrange(9)):
            values = [rng.choice(ODD_VALUES if rng.random() < 0.04 else TEXTS) for _ in range(shape.count("%s"))]
            events.append(shape % tuple(values))
    ending = rng.choice(["\n\n", "\r\n\r\n"])
    data = [f"data: {event}{ending}".encode() for event in [*events, CLOSING[api]]]
    whole, ends = b"".join(data), itertools.accumulate(map(len, data))
    cuts = [*(end for end in ends if rng.random() < 0.8), *rng.sample(range(len(whole)), 2)]
    return [whole[start:stop] for start, stop in itertools.pairwise([0, *sorted(cuts), len(whole)])]


def assembled(dialect, events):
    try:
        return without(dialect.assemble(events), "obfuscation")
    except TypeError:
        return "unreadable"


def reader_for(dialect):
    reader = ReplyReader(dialect, itertools.count().__next__, 0, 1 << 20)
    reader.start(200, {"content-type": "text/event-stream"})
    return reader


@pytest.mark.parametrize("dialect", [each for each in DIALECTS if each.name in SHAPES], ids=lambda each: each.name)
def test_a_stream_is_kept_and_assembled_as_if_each_event_were_parsed_whole(dialect):
    spared = 0
    for seed in range(int(os.environ.get("STREAM_SEEDS", 100))):
        chunks, log = random_stream(dialect.name, random.Random(seed)), StreamLog(dialect)
        for chunk in chunks:
            log.feed(chunk, 0)
        events, (runs, arrivals) = EventReader().feed(b"".join(chunks)), log.so_far()
        assert (list(events_in(of_runs(dialect.name, runs, None))), len(arrivals)) == (events, len(events)), seed
        fewer = list(condensed(runs, dialect.deltas))
        assert assembled(dialect, fewer) == assembled(dialect, events), seed
        spared += len(events) - len(fewer)
    assert spared > 100


def test_an_event_that_is_spelled_like_the_last_is_read_by_its_gaps():
    sample = b'event: d\ndata: {"type":"d","x":{"n":1},"n": 2,"text":"\xc3\xa9"}\n\n'
    template = EventTemplate.of(sample, *EventReader().feed(sample), [("text",), ("n",)])
    assert template.values_in(sample.replace(b" 2", b" [3]").replace(b"\xc3\xa9", b"\\n")) == ["\n", [3]]
    assert template.values_in(sample.replace(b":1", b":2")) is None


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_a_closing_event_is_noticed_at_once_wherever_it_is_cut(dialect):
    kinds = ["message_stop", "error", "ping", "response.completed"]
    for event in [SentEvent("[DONE]"), *(SentEvent({"type": kind}, "") for kind in kinds)]:
        data = event.encode()
        for cut in range(len(data)):
            reader = reader_for(dialect)
            assert not any(reader.feed(b'data: {"delta":"%d"}\n\n' % number) for number in range(5))
            is_closing = dialect.is_last(event) or b"error" in data
            assert [reader.feed(data[:cut]), reader.feed(data[cut:])] == [False, is_closing]


def test_each_event_of_a_long_stream_keeps_its_place_and_its_time():
    reply, reader = turn("word " * 600), reader_for(chat.DIALECT)
    chunks = answer_with(reply, stream=True).chunks
    for chunk in chunks[:-3]:
        reader.feed(chunk)
    assert not reader.is_whole()
    reader.feed(b"".join(chunks[-3:]))
    read = reader.turn()
    assert (read.text, [event.encode() for event in events_in(read.wire)]) == (reply.text, chunks)
    assert read.timing.events == (1000,) * (len(chunks) - 2) + (0, 0)


VALUES = st.sampled_from(["a", "b", None, 2, 3, ["c", "d"], {"text": "e"}])


@given(st.lists(st.fixed_dictionaries({"index": st.integers(0, 1), "text": VALUES}), max_size=8))
def test_events_come_back_from_the_stored_form_and_their_texts_join_by_place(data):
    events = [SentEvent(json.loads(json.dumps(each))) for each in data]
    wire = of_events("other", events, None)
    assert list(events_in(wire)) == events
    joined = {}
    for each in data:
        is_nested = isinstance(each["text"], dict)
        if isinstance(text := "e" if is_nested else each["text"], str | list):
            joined[each["index"], is_nested] = joined.get((each["index"], is_nested), "") + "".join(text)
    assert joined_texts(wire) == list(joined.values())
