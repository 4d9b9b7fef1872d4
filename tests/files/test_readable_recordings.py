"""Recordings that are fit for git, and what `new` adds to one."""

import json
import uuid

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from support import chat_body, history, result, serving, store, task, text_of, trajectory, turn, user
from typer.testing import CliRunner
from upstreams import answer_with, call, mock_upstream

from replay_service.cli import app
from replay_service.dialects import DIALECTS
from replay_service.errors import UserError
from replay_service.files import readable, recording
from replay_service.files.records import quietly
from replay_service.recorder.merging import merged
from replay_service.trajectory import Message

LONG = "".join(f"line {number} of a long text\n" for number in range(300)) + "x" * 5000
TEXTS = st.text('+ a\n\\n"\u2028é', max_size=250) | st.sampled_from(["+", "++", "\ud800" * 120])
VALUES = st.recursive(
    TEXTS | st.integers() | st.none(), lambda v: st.lists(v) | st.dictionaries(TEXTS, v), max_leaves=8
)


def read(path):
    return list(recording.read(quietly(path)))


def echo(seen):
    last = seen.json()["messages"][-1]["content"]
    return answer_with(turn(f"To {last[:20]}\n{LONG[:400]}"), stream=seen.json().get("stream", False))


@examples(max_examples=40)
@given(VALUES)
def test_any_value_comes_back_exactly(value):
    assert readable.joined(json.loads(b"".join(readable.dumps([value])))) == [value]


def test_the_same_runs_in_another_order_give_the_same_bytes(tmp_path):
    def record(path, prompts, **options):
        with serving(upstream=upstream.url, output=path, **options) as server:
            for system, prompt in prompts:
                headers = {"x-replay-run": uuid.uuid4().hex, "x-session-id": uuid.uuid4().hex}
                server.chat([Message("system", system), user(prompt)], headers=headers, stream=True)
        return path

    prompts = [(LONG, "a"), ("Review it.", "a"), (LONG, "b")]
    with mock_upstream(echo) as upstream:
        first = record(tmp_path / "1.json", prompts, readable=True)
        lines = record(tmp_path / "2.jsonl", prompts[::-1])
    for name, flags in [("2.json", []), ("timed.json", ["--keep-timing"])]:
        assert (
            not CliRunner()
            .invoke(app, ["import", str(lines), "-o", str(tmp_path / name), "--readable", *flags])
            .exit_code
        )
    assert first.read_bytes() == (tmp_path / "2.json").read_bytes()
    assert max(map(len, first.read_text().splitlines())) < 160 and json.loads(first.read_text())
    assert {run.turns[0].timing for run in read(tmp_path / "timed.json")} == {
        run.turns[0].timing for run in read(lines)
    }


@pytest.mark.parametrize("dialect", DIALECTS[:2], ids=lambda dialect: dialect.name)
def test_it_serves_the_same_bytes_as_the_lines(tmp_path, dialect):
    lines, tidy = tmp_path / "a.jsonl", tmp_path / "a.json"
    reply = answer_with(turn(LONG[:300], "call_1", command=LONG[:300]), stream=True, dialect=dialect)
    with mock_upstream(lambda seen: reply) as upstream, serving(upstream=upstream.url, output=lines) as server:
        call(server, dialect.name, LONG, stream=True)
    CliRunner().invoke(app, ["import", str(lines), "-o", str(tidy), "--readable"])
    with serving(lines, strict=True) as one, serving(tidy, strict=True) as other:
        served = [call(server, dialect.name, LONG, stream=True).raise_for_status().content for server in (one, other)]
    assert served[0] == served[1]


def test_it_is_continued_as_lines_and_readable_again_afterwards(tmp_path):
    path, headers = tmp_path / "a.json", {"x-replay-run": "r"}
    with mock_upstream(echo) as upstream:
        with serving(upstream=upstream.url, output=path, readable=True) as server:
            reply = text_of(server.chat([user("a")], headers=headers))
        with serving(upstream=upstream.url, output=path) as server:
            server.chat([user("a"), Message("assistant", reply), user("b")], headers=headers)
            assert path.read_bytes().startswith(recording.HEADER) and len(read(path)[0].turns) == 2  # as after a kill
            with pytest.raises(UserError, match="another process"), serving(upstream=upstream.url, output=path):
                pass
    (run,) = read(path)
    assert recording.is_readable(quietly(path)) and [turn.timing is None for turn in run.turns] == [True, False]


def test_sub_agents_stay_with_their_parent_when_files_are_served_together(tmp_path):
    for name in "ab":
        source = store(
            tmp_path / "lines", task(name, session="s"), task(f"{name}-sub", session="t", parent_session="s")
        )
        CliRunner().invoke(app, ["import", str(source), "-o", str(tmp_path / f"{name}.json"), "--readable"])
    rows = json.loads(
        CliRunner().invoke(app, ["inspect", "--json", *(str(tmp_path / f"{n}.json") for n in "ab")]).stdout
    )
    assert [(row["key"], row["sub_agent"]) for row in rows] == [("a", False), ("a", True), ("b", False), ("b", True)]


def test_a_damaged_text_is_refused_with_its_place(tmp_path):
    path = tmp_path / "a.json"
    recording.write_readable(path, [trajectory(user(LONG), turn("ok"))])
    path.write_text(path.read_text().replace('"line 7 of a long text\\n"', "7"))
    with pytest.raises(UserError, match=r"item 1 .* list of strings"):
        read(path)


def test_a_branch_joins_its_run_and_both_ways_replay(tmp_path):
    old, draft = task("a"), tmp_path / "draft.jsonl"
    path, other = store(tmp_path / "a.jsonl", old), [*history(old, 1)[:-1], result("call_a_0", "returncode: 0\nelse")]
    with (
        mock_upstream(lambda seen: answer_with(turn("live"))) as upstream,
        serving(path, upstream=upstream.url, on_miss="forward", strict=True, output=draft) as server,
    ):
        for request in (history(old, 0), other, history(old, 0), history(old, 1)):
            server.http.post("/v1/chat/completions", json=chat_body(request))
    (run,) = merged([old], read(draft), [old])
    with serving(store(path, run), strict=True, on_repeat="next") as server:
        requests = [history(old, 0), other, history(old, 1), history(old, 2)]
        assert [text_of(server.chat(request)) for request in requests] == ["a step 0", "live", "a step 1", "a done"]
        assert server.chat([*history(old, 2), Message("assistant", "a done"), user("And?")]).is_error
    assert len(run.turns) == 4
