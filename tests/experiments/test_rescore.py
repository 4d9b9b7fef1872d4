import json

import pytest
from support import store, task
from sweeping import Workplace, cli

from replay_service.errors import UserError


@pytest.fixture
def recordings(tmp_path):
    return store(tmp_path / "runs.jsonl", *(task(name, reward=0.5) for name in "abcd"))


def rescored(source, *options):
    output = source.parent / "scores"
    assert cli("rescore", source, "-o", output, *options)[0] == 0
    header, *lines = map(json.loads, (output / "scores.jsonl").read_text().splitlines())
    assert header == {"format": "replay-service-scores", "version": 1}
    return sorted(lines, key=lambda line: line["number"]), json.loads((output / "summary.json").read_text())


def test_a_sweep_keeps_its_verdicts_and_its_errored_trials(tmp_path):
    place = Workplace(tmp_path, *map(task, "abc"), plan={"b": "quit"})
    place.sweep("--concurrency-sweep=3", "--verify", """sh -c 'test $REPLAY_INSTANCE_ID = b'""")
    path = place.out / "levels/3/0002-c/trial.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "errored", "error": "timed out"}))
    before = {path: path.read_bytes() for path in place.out.rglob("*") if path.is_file()}
    lines, summary = rescored(place.out, "--scorer=sample_scorers:answered")
    assert [(line["status"], line["verify_exit_code"], [s["values"] for s in line["scores"]]) for line in lines] == [
        ("failed", 1, [{"score": 1}]),
        ("passed", 0, [{"score": 0}]),
        ("errored", 1, []),
    ]
    assert (summary["errored_trials"], summary["scores"][0]["trials"], summary["scores"][0]["mean"]) == (1, 2, 0.5)
    assert {path: path.read_bytes() for path in place.out.rglob("*") if path.is_file()} == before
    assert len(place.noted("started")) == 3


def test_repeats_show_a_judges_variance(recordings):
    lines, summary = rescored(
        recordings, "--scorer=sample_scorers:judge", "--scorer=sample_scorers:turns", "-n2", "-r3"
    )
    assert [(line["instance"], line["reward"], len(line["scores"])) for line in lines] == [("a", 0.5, 6), ("b", 0.5, 6)]
    assert [(row["name"], row["mean"], row["repeat_stdev"], row["errors"]) for row in summary["scores"]] == [
        ("score", 2, 1, 0),
        ("prompt", 17, 0, 0),
        ("turns", 3, 0, 0),
    ]


def test_a_scorers_failure_is_recorded_on_its_trial_and_is_no_zero(recordings):
    lines, summary = rescored(recordings, "--scorer=sample_scorers:picky")
    errors = [line["scores"][0]["error"].partition(":")[0] for line in lines]
    assert errors == ["ZeroDivisionError", "ValueError", "RuntimeError", "ValueError"]
    assert [(row["trials"], row["mean"], row["errors"]) for row in summary["scores"]] == [(0, None, 4)]


def test_concurrency_is_used_and_bounded(recordings):
    lines, summary = rescored(recordings, "--scorer=sample_scorers:together", "-r3", "-c3", "-n1")
    assert sorted(score["values"]["score"] for score in lines[0]["scores"]) == [0, 1, 2]
    (recordings.parent / "scores").rename(recordings.parent / "earlier")
    lines, summary = rescored(recordings, "--scorer=sample_scorers:crowd", "-r4", "-c2")
    assert max(score["values"]["score"] for line in lines for score in line["scores"]) <= 2
    assert summary["scores"][0]["errors"] == 0


def test_the_output_goes_to_a_fresh_folder(recordings, monkeypatch):
    monkeypatch.chdir(recordings.parent)
    monkeypatch.syspath_prepend(recordings.parent / "absent")  # so that sys.path is restored
    (recordings.parent / "scorer_in_this_folder.py").write_text("def one(trial):\n    return 1\n")
    for name in ("scorer_in_this_folder:one", "scorer_in_this_folder.py:one"):
        cli("rescore", recordings, "--scorer", name)
    assert [path.name for path in sorted(recordings.parent.glob("*-rescore-*"))] == [
        "runs.jsonl-rescore-1",
        "runs.jsonl-rescore-2",
    ]
    with pytest.raises(UserError, match="not empty"):
        cli("rescore", recordings, "--scorer=builtins:len", "-o", "runs.jsonl-rescore-1")
    with pytest.raises(UserError, match="only reads"):
        cli("rescore", ".", "--scorer=builtins:len", "-o", "inside")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("plain", "MODULE:FUNCTION"), ("no_such:f", "No module"), ("math:nope", "no attribute"), ("math:pi", "function")],
)
def test_a_bad_scorer_is_named_before_anything_is_written(recordings, name, cause):
    with pytest.raises(UserError, match=cause):
        cli("rescore", recordings, "--scorer", name)
    assert list(recordings.parent.iterdir()) == [recordings]
