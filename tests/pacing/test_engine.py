"""The engine's scheduler and pool, what a request asks of it, and its file. No server runs here."""

import math
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BASH, result, turn, user

from replay_service.dialects.rendering import Rendered
from replay_service.errors import UserError
from replay_service.identity import History
from replay_service.pacing.cache import Rendering
from replay_service.pacing.engine import Engine, Generation, Work
from replay_service.pacing.engine_file import EngineSpec
from replay_service.pacing.live_engine import LiveEngine
from replay_service.pacing.pieces import split_builtin
from replay_service.pacing.scheduler import Playback, Scheduler
from replay_service.pacing.script import Script
from replay_service.pacing.work import WorkCounter, with_output
from replay_service.trajectory import Message, Reasoning, Text, Turn, Usage

HEAD = 'format = "replay-service-engine"\nversion = 1\n'


def engine_of(**keys):
    return Engine(EngineSpec(**{"pool_tokens": 10_000, "step_ms": 1000, **keys}))


def request(output=1, arrived=0.0, **blocks):
    return Generation(Work(list(blocks.items()), sum(blocks.values()), object(), output), arrived)


def token_times(engine, *generations, quiet_until=-math.inf):
    times = {generation: [] for generation in generations}
    for generation in generations:
        engine.add(generation)
    while not engine.is_idle:
        step = engine.schedule(quiet_until)
        for generation in engine.complete(step):
            times[generation].append(round(step.end, 6))
        assert engine.pool.free >= 0 or len(engine.running) <= 1
    return list(times.values())


def test_a_step_costs_each_term_of_the_formula():
    engine = engine_of(arrival_ms=500, token_ms=10, context_ms=1, attention_ms=0.1, admission_ms=2)
    prefill = 1 + 100 * 0.01 + 100 * 50 * 0.0001 + 100 * 0.002
    assert token_times(engine, request(2, a=100)) == [pytest.approx([0.5 + prefill, 0.5 + prefill + 1.01 + 0.101])]


def test_a_long_prompt_is_prefilled_in_chunks_beside_those_that_decode():
    times = token_times(engine_of(token_budget=101), request(5, a=1), request(b=350), request(c=10))
    assert times == [[1, 2, 3, 4, 5], [4], [4]]


@pytest.mark.parametrize("limit", [{"max_sequences": 1}, {"pool_tokens": 150}])
def test_requests_wait_in_order_and_a_small_one_does_not_overtake(limit):
    first, second, small = token_times(engine_of(**limit), request(2, a=100), request(b=100), request(c=1))
    assert (first, second) == ([1, 2], [3])
    assert small >= second


def test_the_newest_is_preempted_and_computes_again_what_was_evicted():
    engine = engine_of(pool_tokens=206, token_ms=1)
    old, new = token_times(engine, request(10, a=100), request(5, b=100))
    assert (engine.preemptions, len(old), len(new), new[:3]) == (1, 10, 5, old[:3])
    assert new[3] - old[-1] == pytest.approx(1 + 0.001 * (4 + 3))  # four tokens of its prompt, and three of its own


def test_a_request_that_runs_alone_may_outgrow_the_pool():
    assert token_times(engine_of(pool_tokens=10), request(3, a=10)) == [[1, 2, 3]]


def test_running_requests_share_a_prefix_and_its_room():
    first, second = request(system=100, a=10), request(system=100, b=10)
    assert token_times(engine_of(pool_tokens=130), first, second) == [[1], [1]]
    assert (first.cached, second.cached) == (0, 100)


def test_the_cache_loses_the_end_of_the_least_recently_used_prompt():
    engine = engine_of(pool_tokens=250, max_sequences=1)
    asked = [request(a=100), request(b=100), request(a=100, more=1), request(c=100), request(b=100, again=1)]
    token_times(engine, *asked)
    assert [each.cached for each in asked] == [0, 0, 100, 0, 250 - 102 - 101]


def test_an_aborted_prefill_leaves_only_what_it_computed():
    engine = engine_of(token_budget=30)
    engine.add(aborted := request(a=100))
    engine.complete(engine.schedule(0))
    engine.abort(aborted)
    token_times(engine, again := request(a=100))
    assert again.cached == 30


@given(st.lists(st.tuples(*[st.integers(1, 60)] * 3, st.integers(0, 2)), min_size=1), st.integers(130, 400))
def test_steps_taken_as_one_end_as_single_steps_do_and_the_pool_is_given_back(sizes, pool):
    def ends(quiet_until):
        engine = engine_of(pool_tokens=pool, token_budget=40, max_sequences=5, token_ms=7.1, context_ms=0.37)
        asked = [
            request(output, start * 1.01, **{f"system {shared}": 20 * shared + 1, f"own {place}": prompt})
            for place, (start, prompt, output, shared) in enumerate(sorted(sizes))
        ]
        times = token_times(engine, *asked, quiet_until=quiet_until)
        assert engine.pool.free == pool
        return [time for each in times for time in (each[0], each[-1])]

    assert ends(math.inf) == pytest.approx(ends(-math.inf))


def test_a_request_that_we_hand_over_after_its_step_began_is_reported_as_late():
    live, scheduler = LiveEngine(EngineSpec(pool_tokens=99, step_ms=1000), 1, split_builtin), Scheduler(Mock())
    scheduler.now = lambda: 10.5
    script = Script(Rendering.of(Rendered([(b"x", 1)])), [1], [0], request(50, a=1).work)
    first, second = (Playback(script, arrival, print, print) for arrival in (10, 7))
    with live.generating(script, first, scheduler), live.generating(script, second, scheduler):
        assert (first.lag, second.lag) == (0, 3)


def test_a_prompt_has_its_recorded_size_and_starts_with_the_blocks_of_the_one_before():
    counter, opening = WorkCounter(split_builtin), [Message("system", "s" * 4000), user("t" * 400)]
    reply = turn("go", "c", usage=Usage(1100, 10))
    first = counter.prompt(History.of(opening), [BASH], reply)
    later = History.of([*opening, reply.as_message(), result("c")])
    second = counter.prompt(later, [BASH], turn(usage=Usage(1500, 10)))
    assert (first.prompt, second.prompt, sum(tokens for _, tokens in second.blocks)) == (1100, 1500, 1500)
    assert (second.blocks[:3], second.blocks[3][0]) == (first.blocks, first.reply_key)
    other_task = counter.prompt(History.of([opening[0], user("u")]), [BASH], turn(usage=Usage(1050, 10)))
    other_tools = counter.prompt(History.of(opening), [], reply)
    assert [len(set(first.blocks) & set(each.blocks)) for each in (other_task, other_tools)] == [2, 1]


def test_what_the_text_cannot_explain_of_a_usage_is_not_shared():
    history = History.of([Message("system", "Be brief."), user("a")])
    work = WorkCounter(split_builtin).prompt(history, [], turn(usage=Usage(5000, 1)))
    assert [tokens for _, tokens in work.blocks] == [3, 4997]


def test_without_usage_a_prompt_is_its_tokens():
    history = History.of([Message("system", "one two"), user("three four five")])
    assert WorkCounter(split_builtin).prompt(history, [], turn(usage=None)).prompt == 5


def test_a_real_tokenizer_counts_a_long_text_from_a_sample_of_all_its_parts():
    text, seen = "plain words " * 5000 + "1,2,3,4,5,6," * 5000, []
    counter = WorkCounter(lambda sample: seen.append(sample) or split_builtin(sample))
    counted = counter.prompt(History.of([user(text)]), [], turn(usage=None)).prompt
    assert counted == pytest.approx(len(split_builtin(text)), rel=0.05)
    assert sum(map(len, seen)) < len(text) / 5


@pytest.mark.parametrize(
    ("thought", "usage", "expected"),
    [
        (None, None, (20, 0)),
        (None, Usage(1, 25), (25, 0)),
        (None, Usage(1, 1), (20, 0)),
        (None, Usage(1, 125, reasoning_tokens=100), (125, 100)),
        (None, Usage(1, 25, reasoning_tokens=100), (120, 100)),
        (Reasoning("", "sealed"), Usage(1, 125), (125, 105)),
        (Reasoning("a summary"), Usage(1, 125, reasoning_tokens=100), (125, 0)),
    ],
)
def test_the_output_is_the_usages_with_the_reasoning_that_the_log_lacks(thought, usage, expected):
    work = with_output(Work([], 1, 0), Turn((*filter(None, [thought]), Text("x")), usage=usage), pieces=20)
    assert (work.output, work.unseen) == expected


def test_a_file_reads_back_also_as_windows_saves_it(tmp_path):
    spec = EngineSpec(model_name='a "b" \\ é\n\x7f', pool_tokens=5, step_ms=1.5, attention_ms=1e-9)
    (tmp_path / "e").write_text(spec.text(["a remark"]), encoding="utf-8-sig", newline="\r\n")
    assert EngineSpec.read(tmp_path / "e") == spec


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it must start with format"),
        ('{"step_ms": 1}', "which is TOML"),
        (HEAD.replace("1", "2"), "version 2 is newer"),
        (HEAD + "step_ms = 1", "missing required field `pool_tokens`"),
        (HEAD + "pool_token = 1", "no key `pool_token`. Use pool_tokens"),
        (HEAD + "pool_tokens = 34,000", "line 3"),
        (HEAD + "pool_tokens = 34.000\nstep_ms = 1", "`pool_tokens`"),
        (HEAD + "pool_tokens = 0\nstep_ms = 1", "`pool_tokens`"),
        (HEAD + "pool_tokens = 1\nstep_ms = nan", "`step_ms`"),
        (HEAD + "pool_tokens = 1\nstep_ms = 1\ntoken_ms = -1", "`token_ms`"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "e").write_text(text)
    with pytest.raises(UserError, match=cause):
        EngineSpec.read(tmp_path / "e")
