"""A benchmaker store is indexed without building its turns, and must serve as if they had been built."""

import json

from support import result, serving, store, text_of, turn, user

from replay_service.catalog.keys import fingerprint
from replay_service.catalog.load import LoadReport, load, load_packed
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


def test_the_outline_and_the_replies_equal_those_of_the_whole_trajectory(tmp_path):
    path = tmp_path / "replay-trajectories.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    whole = list(load([path], LoadReport()))
    outlines = [packed.fingerprints for packed in load_packed([path], LoadReport())]
    assert outlines == [[fingerprint(turn.as_message()) for turn in trajectory.turns] for trajectory in whole]
    compacted = [user("So far, a summary."), whole[0].turns[1].as_message(), result("call_1_0")]
    with serving(path) as packed, serving(store(tmp_path / "imported.jsonl", *whole)) as imported:
        assert text_of(packed.chat(compacted)) == " end "
        for request in (compacted, [user("# Task: b")], [user("# Task: b"), turn("one \ud83d").as_message()]):
            assert packed.chat(request).content == imported.chat(request).content
