"""Pieces, deadlines and the scheduler. Time is a clock that the test moves."""

import select

import pytest
from hypothesis import given
from hypothesis import strategies as st
from raw_client import arrived, raw_request, words
from support import ManualClock, chat_body, task, text_of, trajectory, turn, user, wait_until
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from replay_service.dialects.rendering import Rendered
from replay_service.errors import UserError
from replay_service.pacing.cache import Rendering
from replay_service.pacing.pieces import load_tokenizer, split_at, split_builtin
from replay_service.pacing.scheduler import BATCH, Playback, Scheduler
from replay_service.pacing.script import Pace
from replay_service.pacing.words import remembering_words
from replay_service.trajectory import Timing

ANY_TEXT = st.text(st.characters() | st.sampled_from(" \n\ud83d\udc00\u2028🛠"))
TWO_SECONDS = {"time_to_first_token": 2000, "inter_token_time": 2000}
FOUR = trajectory(user("# Task: a"), turn("one two three four", timing=Timing(None, 2, 8)))


def streamed(events, pace):
    return pace.script(Rendering.of(Rendered(events, streamed=True)), None, "t")


@pytest.fixture(scope="module")
def bytewise(tmp_path_factory):
    """A Hugging Face tokenizer with one token for each byte, which trims spaces from its offsets."""
    folder, alphabet = tmp_path_factory.mktemp("tokenizer"), sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return load_tokenizer(str(folder))


@given(ANY_TEXT)
def test_the_pieces_of_any_text_join_to_it_and_none_is_empty(bytewise, text):
    for split in (split_builtin, bytewise):
        pieces = [piece for piece, _ in split(text)]
        assert "".join(pieces) == text
        assert all(pieces)
    assert sum(tokens for _, tokens in bytewise(text)) == len(text.encode(errors="surrogatepass"))


@given(ANY_TEXT.filter(bool), st.data())
def test_that_holds_for_any_offsets(text, data):
    place = st.integers(0, len(text))
    pieces = [piece for piece, _ in split_at(text, data.draw(st.lists(st.tuples(place, place).map(sorted))))]
    assert "".join(pieces) == text
    assert all(pieces)


def test_tokens_that_share_a_character_go_together_and_keep_their_time(bytewise):
    assert bytewise("a🛠b") == [("a", 1), ("🛠", 4), ("b", 1)]
    events = [(piece.encode(), tokens) for piece, tokens in bytewise("a🛠b")]
    assert list(streamed(events, Pace(10, 1)).due) == [10, 14, 15]


FRAGMENTS = [" ", "  ", " the", " in the", "end", "A", "_", "\n", "\t", "'s", ".", "1", "é", "🛠", "\xa0", "<|im_end|>"]


def trained(by_words):
    """A tokenizer with merges, and the texts that it was asked to cut."""
    tokenizer, asked = Tokenizer(models.BPE()), []
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=by_words)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=["<|im_end|>"], show_progress=False)
    tokenizer.train_from_iterator([one + other for one in FRAGMENTS for other in FRAGMENTS], trainer)

    def split(text):
        asked.append(text)
        return split_at(text, tokenizer.encode(text).offsets)

    return split, remembering_words(split, ["<|im_end|>"]), asked


@pytest.mark.parametrize("by_words", [True, False], ids=["tokens within words", "tokens across words"])
def test_remembered_words_are_cut_as_the_tokenizer_cuts_the_whole_text(by_words):
    split, remembering, _ = trained(by_words)

    @given(st.lists(st.lists(st.sampled_from(FRAGMENTS)).map("".join), min_size=3))
    def check(texts):
        assert list(map(remembering, texts)) == list(map(split, texts))

    check()


def test_a_tokenizer_is_asked_only_for_the_first_word_and_new_ones():
    _, remembering, asked = trained(by_words=True)
    remembering("We cut some_words twice")
    remembering("We cut more_words twice")
    assert asked[-1] == "We more"


def test_a_folder_that_holds_no_tokenizer_is_a_clear_error(tmp_path):
    with pytest.raises(UserError, match="cannot load the tokenizer"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize(
    ("pace", "timing", "times"),
    [
        (Pace(1, 2), Timing(None, 5, 9), [1, 3, 5]),
        (Pace(1, 2, recorded=True), Timing(None, 5, 9), [5, 7, 9]),
        (Pace(1, 2, recorded=True), None, [1, 3, 5]),
        (Pace(1, 2, recorded=True), Timing(duration=9), [1, 5, 9]),
        (Pace(4, 2, recorded=True), Timing(duration=3), [3, 3, 3]),
        (Pace(1, 2, recorded=True, speed=2), Timing(None, 4, 8), [2, 3, 4]),
    ],
)
def test_token_times(pace, timing, times):
    assert pace.token_times(3, timing, "t") == times


def test_jitter_is_bounded_and_fixed_by_seed_and_turn():
    def times(seed, turn_id):
        return Pace(1, 1, jitter=0.25, seed=seed).token_times(200, None, turn_id)

    gaps = [later - earlier for earlier, later in zip([0, *times(1, "t")], times(1, "t"), strict=False)]
    assert 0.75 <= min(gaps) < 0.8 < 1.2 < max(gaps) <= 1.25
    assert times(1, "t") not in (times(2, "t"), times(1, "u"))
    assert times(1, "t")[0] == pytest.approx(0.8473559)  # the same in every process


class SteppedClock:
    time, timer = 0.0, None

    def now(self):
        return self.time

    def call_at(self, when, callback):
        self.timer = when, callback
        return self

    def cancel(self):
        self.timer = None


def test_a_late_scheduler_sends_all_that_is_due_in_one_write_and_keeps_later_deadlines():
    clock, writes = SteppedClock(), []
    playback = Playback(streamed([(b"x", 1)] * 5, Pace(0, 1)), 0, writes.append, lambda: None)
    Scheduler(clock).play(playback)
    clock.time = 2.5
    clock.timer[1]()
    assert (writes, playback.lag, clock.timer[0]) == ([b"xxx"], 2.5, 3)


def test_one_pass_writes_a_bounded_batch():
    clock, writes = SteppedClock(), []
    scheduler, one_event = Scheduler(clock), streamed([(b"x", 1)], Pace())
    for _ in range(BATCH + 1):
        scheduler.play(Playback(one_event, 0, writes.append, lambda: None))
    clock.timer[1]()
    assert len(writes) == BATCH
    clock.timer[1]()
    assert len(writes) == BATCH + 1


@pytest.mark.parametrize("pace", [TWO_SECONDS, {"timing": "recorded"}], ids=["fixed", "recorded"])
@pytest.mark.usefixtures("transport")
def test_tokens_go_out_at_their_deadlines_and_never_before(serve, pace):
    clock = ManualClock()
    server = serve(FOUR, **pace, clock=clock)
    with raw_request(server, chat_body([user("# Task: a")], stream=True)) as connection:
        for when, expected in [(1.99, ""), (2, "one"), (3.99, ""), (7, " two three"), (7.99, ""), (8, " four")]:
            clock.move_to(when)
            assert words(arrived(server, connection)) == expected
    wait_until(lambda: server.metric("replay_pacing_lag_seconds_count"))
    assert (server.metric("replay_pacing_lag_seconds_sum"), server.metric("replay_tokens_total")) == (3, 4)


@pytest.mark.usefixtures("transport")
def test_a_reply_that_is_not_streamed_comes_when_its_last_token_would(serve):
    clock = ManualClock()
    server = serve(FOUR, **TWO_SECONDS, clock=clock)
    with raw_request(server, chat_body([user("# Task: a")])) as connection:
        clock.move_to(7.99)
        assert arrived(server, connection) == b""
        clock.move_to(8)
        assert b"server-timing: replay;dur=8000.00" in wait_until(lambda: arrived(server, connection))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.usefixtures("transport")
def test_a_client_that_hangs_up_frees_its_stream_at_once_and_quietly(serve, caplog, stream):
    clock = ManualClock()
    server = serve(FOUR, **TWO_SECONDS, clock=clock)
    with raw_request(server, chat_body([user("# Task: a")], stream=stream)):
        clock.move_to(2)
        assert server.metric("replay_active_streams") == 1
    wait_until(lambda: server.metric("replay_active_streams") == 0)
    clock.move_to(9)
    assert (caplog.records, server.metric("replay_tokens_total")) == ([], 0)


@pytest.mark.parametrize("pace", [0, 1e-6], ids=["at once", "paced"])
@pytest.mark.usefixtures("transport")
def test_a_client_that_stops_reading_is_dropped_and_delays_nobody(serve, caplog, pace):
    server = serve(
        trajectory(user("# Task: big"), turn("word " * 60_000)), task("a"), send_timeout=0.1, inter_token_time=pace
    )
    with raw_request(server, chat_body([user("# Task: big")], stream=True), receive_buffer=4096) as connection:
        wait_until(lambda: select.select([connection], [], [], 0)[0])
        assert text_of(server.chat([user("# Task: a\nFix it.")])) == "a step 0"
        wait_until(lambda: len(server.connections) == 1)
        assert server.metric("replay_active_streams") == 0
    assert caplog.records == []


@pytest.mark.parametrize(("stream", "tokens"), [(True, 4), (False, 6)])
def test_only_a_reply_that_is_neither_streamed_nor_paced_counts_by_its_length(serve, stream, tokens):
    server = serve(trajectory(user("Count."), turn("alpha bravo charlie echo")))
    server.chat([user("Count.")], stream=stream)
    wait_until(lambda: server.metric("replay_tokens_total") == tokens)
