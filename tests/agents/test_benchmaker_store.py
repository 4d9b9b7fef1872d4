"""A benchmaker store has replies and no requests."""

import json

from support import result, serving, store, text_of, turn, user

from replay_service.catalog.load import LoadReport, load
from replay_service.trajectory import Usage

CALLS = [{"name": "bash", "arguments": {"command": "é"}}, {"id": "own", "name": "bash", "arguments": "{ }"}]
ROWS = [
    {
        "key": "a",
        "turns": [{"tool_calls": CALLS}, {"content": "dropped"}, {"tool_calls": CALLS[:1]}, {"content": " end "}],
    },
    {"key": "b", "turns": [{"content": "one \ud83d"}, {"content": None}, {"content": "three"}]},
]


def test_counts_written_as_floats_or_text_are_read(tmp_path):
    row = {"key": "a", "turns": [{"content": "x", "usage": {"prompt_tokens": 5.0, "completion_tokens": "2"}}]}
    for text in (json.dumps(row), json.dumps([row], indent=1)):
        (tmp_path / "store.json").write_text(text)
        assert next(load([tmp_path / "store.json"], LoadReport())).turns[0].usage == Usage(5, 2)


def test_a_store_is_served_as_its_import_is(tmp_path):
    path = tmp_path / "replay-trajectories.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    whole = list(load([path], LoadReport()))
    compacted = [user("So far, a summary."), whole[0].turns[1].as_message(), result("call_1_0")]
    with serving(path) as direct, serving(store(tmp_path / "imported.jsonl", *whole)) as imported:
        assert text_of(direct.chat(compacted)) == " end "
        for request in (compacted, [user("# Task: b")], [user("# Task: b"), turn("one \ud83d").as_message()]):
            assert direct.chat(request).content == imported.chat(request).content
