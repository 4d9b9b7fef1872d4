"""The quick ways in which a stream is read give what the plain way gives."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import turn
from upstreams import answer_with

from replay_service.dialects import DIALECTS, chat, responses
from replay_service.dialects.sse import EventReader, SentEvent
from replay_service.dialects.wire import events_in, of_events
from replay_service.recorder.redaction import joined_texts
from replay_service.recorder.replies import ReplyReader

PIECES = [b"data: ", b'data: {"a":1}', b'data: {"type":"t"}', b'data: {"type":1}', b"event: t\n", b"event: 1\n"]
PIECES += [b"\n", b"\n\n", b"\n\n", b"\r", b": x", b"{", b"}", b"\xef\xbb\xbf"]


def reader_for(dialect):
    reader = ReplyReader(dialect, itertools.count().__next__, 0, 1 << 20)
    reader.start(200, "text/event-stream")
    return reader


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map(b"".join), max_size=6))
def test_events_are_the_same_however_the_bytes_are_cut(chunks):
    whole, bytewise = EventReader(), EventReader()
    assert [event for chunk in chunks for event in whole.feed(chunk)] == [
        event for byte in b"".join(chunks) for event in bytewise.feed(bytes([byte]))
    ]


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_a_closing_event_is_noticed_at_once_wherever_it_is_cut(dialect):
    kinds = ["message_stop", "error", "ping", *responses._ENDINGS]
    for event in [SentEvent("[DONE]"), *(SentEvent({"type": kind}, "") for kind in kinds)]:
        data = event.encode()
        for cut in range(len(data)):
            reader = reader_for(dialect)
            assert [reader.feed(data[:cut]), reader.feed(data[cut:])] == [False, dialect.is_last(event)]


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
