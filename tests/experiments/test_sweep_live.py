from support import task, turn
from sweeping import Workplace
from upstreams import answer_with, mock_upstream

from replay_service.catalog.load import LoadReport, load

KEY = "sk-the-real-models-own-key"


def test_a_sweep_forked_at_turn_2_keeps_the_whole_run_and_no_key(tmp_path):
    place = Workplace(tmp_path, task("a", 4))
    with mock_upstream(lambda seen: answer_with(turn("live"))) as upstream:
        assert place.sweep("--live-from=2", "--upstream", upstream.url, "--upstream-api-key", KEY)[0] == 0
    (run,) = load([place.out / "live.jsonl"], LoadReport())
    assert (run.instance_id, [turn.text for turn in run.turns]) == ("a", ["a step 0", "a step 1", "live"])
    assert [KEY in seen.headers["authorization"] for seen in upstream.seen] == [True]
    assert not any(KEY.encode() in path.read_bytes() for path in place.out.rglob("*") if path.is_file())
