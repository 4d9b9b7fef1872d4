import json

import pytest
from support import history, result, serving, store, task, user
from sweeping import cli

from replay_service import jsontext
from replay_service.errors import UserError
from replay_service.experiments.report.findings import percent
from replay_service.files import journal


def call(turn, started, ended, run="r", **fields):
    known = {"instance": "a", "attempt": 0, "api": "chat", "outcome": "hit", "completed": True, "recorded_turns": 3}
    return journal.JournalCall(run=run, turn=turn, started=started, ended=ended, **known | fields)


def report_of(folder, *files, dropped=None):
    for number, calls in enumerate(files):
        lines = [
            *(journal.JournalLine(call=call) for call in calls),
            *([journal.JournalLine(dropped=dropped)] if dropped else []),
        ]
        data = b"".join(jsontext.dumps_struct(line) + b"\n" for line in lines)
        (folder / f"calls-{number}.jsonl").write_bytes(journal.HEADER + data)
    return json.loads(cli("report", folder, "--json")[1])


def waits(report):
    return [[end - start for kind, start, end in trial["timeline"] if kind == "sandbox"] for trial in report["trials"]]


def test_sandbox_time_runs_from_a_reply_to_the_next_request_across_replicas(tmp_path):
    report = report_of(tmp_path, [call(0, 0, 1), call(2, 14, 15, lag=0.5)], [call(1, 3, 4)])
    (level,) = report["levels"]
    assert (level["sandbox_p50_seconds"], level["sandbox_p95_seconds"], level["lag_max_seconds"]) == (2, 10, 0.5)
    assert (level["passed"], level["accuracy"], level["total"], level["stopped_short"]) == (None, None, 1, 0)
    assert "ran late" in report["notes"][-1]


def test_percentiles_are_by_nearest_rank(tmp_path):
    runs = [[call(0, 0, 1, run=str(wait)), call(1, 1 + wait, 200, run=str(wait))] for wait in range(1, 101)]
    (level,) = report_of(tmp_path, *runs)["levels"]
    assert (level["sandbox_p50_seconds"], level["sandbox_p95_seconds"], level["concurrency"]) == (50, 95, 100)


def test_backoff_and_side_calls_are_no_sandbox_time(tmp_path):
    fault = {"outcome": "fault", "reason": "429"}
    calls = [call(0, 0, 1, **fault), call(0, 5, 6), call(1, 7, 7, **fault), call(1, 20, 21)]
    report = report_of(tmp_path, [*calls, call(0, 22, 40, side=True, recorded_turns=1), call(2, 41, 42)])
    assert waits(report) == [[1]]
    assert (report["trials"][0]["turns"], report["trials"][0]["stopped_short"]) == (3, False)


def test_a_side_call_miss_is_a_miss_and_a_cut_reply_is_not_served(tmp_path):
    title = call(0, 0, 0, outcome="miss", reason="side_call")
    report = report_of(tmp_path, [title, call(0, 1, 2), call(1, 3, 4), call(2, 5, 6, completed=False)])
    (trial,) = report["trials"]
    assert (trial["misses"], trial["turns"], trial["stopped_short"]) == (1, 2, True)


def test_runs_that_share_an_id_are_told_apart_and_never_guessed_at(tmp_path):
    one_by_one = [call(turn, start + 2 * turn, start + 2 * turn + 1) for start in (0, 100) for turn in range(3)]
    assert waits(report_of(tmp_path, one_by_one)) == [[1, 1], [1, 1]]
    at_once = [call(0, 0, 1), call(0, 2, 3), call(1, 4, 5), call(2, 6, 7), call(1, 50, 51), call(2, 53, 54)]
    report = report_of(tmp_path, at_once)
    assert sorted(waits(report)) == [[1], [2]]
    assert "shared a run id: 2" in report["notes"][-1]


def test_lost_lines_make_the_report_incomplete(tmp_path):
    report = report_of(tmp_path, [call(0, 0, 1)], dropped=7)
    assert not report["complete"]
    assert "7 calls are missing" in " ".join(report["notes"])
    assert cli("report", tmp_path, "--fail-on=miss")[0] == 1


def test_a_real_journal_agrees_with_the_counters(tmp_path):
    recorded = task("a")
    with serving(store(tmp_path / "a.jsonl", recorded), journal=tmp_path / "journal") as served:
        served.chat(history(recorded, 0))
        served.chat([*history(recorded, 1)[:-1], result("call_a_0", "returncode: 2\n\x1b[2Jno")])
        served.chat([user("# Task: \x1b[2Jother")])
        counted = served.metric("replay_misses_total"), served.metric("replay_divergences_total")
    report = json.loads(cli("report", tmp_path / "journal", "--json")[1])
    assert (report["levels"][0]["misses"], report["levels"][0]["divergences"]) == counted == (1, 1)
    first = report["trials"][0]["first_divergence"]
    assert (first["turn"], first["command"], first["recorded_status"], first["observed_status"]) == (
        (1, "ls", "exit 0", "exit 2")
    )
    _, table = cli("report", tmp_path / "journal", "--json", "--html", tmp_path / "page.html")
    assert json.loads(table) == report
    assert "No call diverged" not in (tmp_path / "page.html").read_text()
    assert "\x1b" not in cli("report", tmp_path / "journal")[1]


def test_an_empty_journal_reports_nothing_and_passes_no_check(tmp_path):
    assert report_of(tmp_path, [])["levels"][0]["total"] == 0
    assert cli("report", tmp_path, "--html", tmp_path / "page.html", "--fail-on=miss")[0] == 1


def test_bad_folders_and_files_name_their_cause(tmp_path):
    with pytest.raises(UserError, match="there is no folder"):
        cli("report", tmp_path / "absent")
    with pytest.raises(UserError, match="neither a sweep"):
        cli("report", tmp_path)
    report_of(tmp_path, [])
    with pytest.raises(UserError, match="would replace"):
        cli("report", tmp_path, "--html", tmp_path / "calls-0.jsonl")
    with pytest.raises(UserError, match="cannot write"):
        cli("report", tmp_path, "--html", tmp_path / "absent/page.html")
    (tmp_path / "calls-0.jsonl").write_text('{"format": "replay-service-journal", "version": 99}\n')
    with pytest.raises(UserError, match="newer"):
        cli("report", tmp_path)


def test_one_failure_in_many_is_never_rounded_away():
    assert list(map(percent, (0, 0.00001, 0.99999, 1))) == ["0.0%", "0.1%", "99.9%", "100.0%"]
