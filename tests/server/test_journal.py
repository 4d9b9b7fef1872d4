import pytest
from support import history, result, task, user

from replay_service.errors import UserError
from replay_service.experiments.calls import Trace
from replay_service.files import journal
from replay_service.server import journal as writer
from replay_service.server.metrics import Metrics

pytestmark = pytest.mark.usefixtures("transport")
A = task("a")


def calls_in(folder, warnings=None):
    return list(journal.read(folder, pytest.fail if warnings is None else warnings.append))


def test_each_call_has_a_line_and_a_differing_result_an_excerpt_without_keys(serve, tmp_path):
    key = "key-0123456789"
    server, headers = serve(A, journal=tmp_path / "j", api_key=key), {"x-api-key": key, "x-replay-run": "r"}
    failed = result("call_a_0", f"returncode: 3\n{key}\n{'x' * 5000}\nthe end")
    for request in (history(A, 1), [*history(A, 1)[:-1], failed], [user("# Task: b")]):
        server.chat(request, headers=headers)
    server.http.post("/journal/flush", headers=headers)
    hit, diverged, missed = calls_in(tmp_path / "j")
    assert (hit.run, hit.instance, hit.attempt, hit.turn, hit.outcome, hit.completed) == ("r", "a", 0, 1, "hit", True)
    command = task("a").turns[0].calls[0].arguments
    assert (hit.recorded_turns, hit.results) == (
        3,
        [journal.JournalResult("bash", "exit 0", "exit 0", command=command)],
    )
    assert hit.started <= hit.ended <= diverged.started
    (tool,) = diverged.results
    assert (diverged.reason, tool.diverged, tool.observed_status, tool.command) == (
        "tool_status",
        True,
        "exit 3",
        '{"command": "ls"}',
    )
    assert tool.observed.startswith("returncode: 3\n[redacted]")
    assert tool.observed.endswith("the end")
    assert len(tool.observed) < 500
    assert (missed.outcome, missed.reason, missed.attempt) == ("miss", "unknown_task", None)


def test_an_empty_stop_at_a_divergence_is_no_turn_reached(serve, tmp_path):
    server = serve(A, journal=tmp_path / "j", validate_observations=True)
    for request in (history(A, 0), [*history(A, 1)[:-1], result("call_a_0", "returncode: 3")]):
        server.chat(request)
    server.http.post("/journal/flush")
    calls = calls_in(tmp_path / "j")
    assert ([call.action for call in calls], Trace(calls).turns_served()) == (["continue", "stop"], 1)


def test_a_full_queue_drops_calls_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_WAITING", 2)
    monkeypatch.setattr(writer, "_BATCH_SECONDS", 60)
    metrics, warnings = Metrics(1), []
    slow = writer.Journal(tmp_path, metrics)
    for number in range(5):
        slow.add(
            journal.JournalCall(run=None, instance="a", attempt=0, turn=number, api="chat", outcome="hit", started=0)
        )
    slow.close()
    assert [call.turn for call in calls_in(tmp_path, warnings)] == [0, 1]
    assert metrics.counts("journal_dropped") == {(): 3}
    assert "3 calls are missing" in warnings[0]


def test_a_newer_journal_is_refused(tmp_path):
    (tmp_path / "calls-x.jsonl").write_text('{"format": "replay-service-journal", "version": 99}\n')
    with pytest.raises(UserError, match="newer"):
        calls_in(tmp_path)
