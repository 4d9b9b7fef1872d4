"""Folders, job layouts, and one run in several files."""

import os

import pytest
from log_samples import (
    ANSWER,
    assistant,
    atif_run,
    chat,
    claude_run,
    completion,
    jsonl,
    openhands,
    pi_events,
    pi_messages,
    pi_reply,
    pi_session,
    read,
    user,
    write,
)

from replay_service.catalog.load import LoadReport, load
from replay_service.errors import UserError


def _row(name):
    return {"instance_id": name, "messages": chat()}


def _result(trial, **fields):
    write(trial / "result.json", {"task_name": "build-1", **fields})


def test_the_walk_is_ordered_and_reads_each_real_file_once(tmp_path):
    for name in ("b/x", "a", ".pi/agent/x", ".git/x", "node_modules/x", "map/..2026_01/x"):
        write(tmp_path / name, _row(name))
    (tmp_path / "map/..data").symlink_to("..2026_01")
    (tmp_path / "map/x").symlink_to("..data/x")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    (tmp_path / "b/again").symlink_to(tmp_path / "a")
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "self").symlink_to("self")
    os.mkfifo(tmp_path / "pipe")
    runs, report = read(tmp_path, tmp_path / "a", tmp_path / "b")
    assert [run.instance_id for run in runs] == [".pi/agent/x", "a", "b/x", "map/..2026_01/x"]
    assert runs[-1].source == str(tmp_path / "map/x")
    assert [path.name for path, _ in report.skipped] == ["dangling", "pipe", "self"]


def test_a_missing_file_or_a_pipe_is_an_error(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="pipe: is a pipe"):
        read(tmp_path / "pipe")
    with pytest.raises(UserError, match="gone: cannot be read: No such file"):
        read(tmp_path / "gone")


def test_files_that_are_no_logs_are_passed_over(tmp_path):
    others = {
        "tsconfig.json": b'{\n  // strict\n  "compilerOptions": {},\n}',
        "README.md": b"A fixture:\n" + jsonl([_row("example")]).encode(),
        "notes.txt": b"A fixture:\n" + jsonl([_row("example")]).encode(),
        "locale.json": b'{"messages": ["hello"]}',
        "empty.jsonl": b"",
        "image.png": bytes(range(256)),
        "broken.tar.gz": b"\x1f\x8bxx",
    }
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    write(tmp_path / "log.jsonl", _row("real"))
    runs, report = read(tmp_path)
    assert [run.instance_id for run in runs] == ["real"]
    assert sorted(path.name for path, _ in report.passed_over) == sorted(others)
    assert report.skipped == []


def test_a_damaged_log_stops_the_load_or_is_skipped_whole(tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl([_row("a")]) + "{oops\n" + jsonl([_row("a")]), encoding="utf-8")
    (tmp_path / "b.json").write_text(jsonl([atif_run()])[:-30], encoding="utf-8")
    write(tmp_path / "c.jsonl", _row("c"))
    with pytest.raises(UserError, match=r"a\.jsonl:2.*--skip-damaged"):
        read(tmp_path)
    runs, report = read(tmp_path, skip_damaged=True)
    assert [run.instance_id for run in runs] == ["c"]
    assert [reason.partition(":")[0] for _, reason in report.skipped] == ["damaged", "damaged"]
    assert report.read.total() == 1


def test_nothing_left_says_what_was_skipped(tmp_path):
    with pytest.raises(UserError, match="no files"):
        read(tmp_path)
    write(tmp_path / "unanswered.jsonl", [{"messages": [user("hi")]}] * 2)
    (tmp_path / "notes").write_text("hello")
    with pytest.raises(UserError, match=r"(?s)unanswered.jsonl and 1 more: no model reply.*notes: not a log"):
        read(tmp_path)


def test_trajectories_come_one_at_a_time_through_progress(tmp_path):
    files = [write(tmp_path / name, _row(name)) for name in "ab"]
    started = []

    def progress(paths):
        for path in paths:
            started.append(path)
            yield path

    assert next(load([tmp_path], LoadReport(), progress=progress)).instance_id == "a"
    assert started == files[:1]


def test_an_event_log_stands_in_for_its_session_file(tmp_path):
    session = write(tmp_path / "a/session.jsonl", pi_session(pi_messages()))
    events = write(tmp_path / "b/events.jsonl", pi_events(pi_messages()))
    (run,), report = read(tmp_path)
    assert not run.turns[0].rebuilt
    assert report.passed_over == [(session, f"the same run as {events}")]


def test_a_resumed_session_stands_in_for_its_shorter_event_log(tmp_path):
    write(tmp_path / "session.jsonl", pi_session([*pi_messages(), user("Fix it."), pi_reply("Fixed.", at=9000)]))
    write(tmp_path / "events.jsonl", pi_events(pi_messages()))
    (run,), _ = read(tmp_path)
    assert run.turns[-1].text == "Fixed."


def test_two_runs_under_one_session_id_stay_two(tmp_path):
    write(tmp_path / "session.jsonl", pi_session(pi_messages(at=1000)))
    write(tmp_path / "events.jsonl", pi_events(pi_messages(at=5000)))
    assert len(read(tmp_path)[0]) == 2


def test_a_harbor_trial_gives_id_reward_and_timing(tmp_path):
    trial = tmp_path / "build__Ab3"
    write(trial / "agent/trajectory.json", atif_run())
    times = {"metadata": {"api_request_times_msec": [1500, 250]}}
    _result(trial, verifier_result={"rewards": {"reward": 0.5, "style": 1}}, agent_result=times)
    write(tmp_path / "result.json", {"n_total_trials": 1})
    for path in (tmp_path, trial / "agent/trajectory.json"):
        (run,), _ = read(path)
        assert (run.instance_id, run.reward) == ("build-1", 0.5)
        assert [turn.timing.duration for turn in run.turns] == [1.5, 0.25]


def test_each_step_of_a_trial_has_its_own_reward(tmp_path):
    steps = [{"step_name": name, "verifier_result": {"rewards": {"ok": n}}} for n, name in enumerate("ab")]
    _result(tmp_path, step_results=steps)
    for name in "ab":
        write(tmp_path / "steps" / name / "agent/trajectory.json", atif_run())
    assert [(run.instance_id, run.reward) for run in read(tmp_path)[0]] == [("build-1", 0), ("build-1", 1)]


def test_an_exception_is_a_failure_only_without_a_reward(tmp_path):
    for name, rewards in (("crashed", None), ("timed-out", {"reward": 0})):
        write(tmp_path / name / "agent/trajectory.json", atif_run())
        _result(tmp_path / name, exception_info={"exception_type": "Boom"}, verifier_result={"rewards": rewards})
    (run,), report = read(tmp_path)
    assert run.reward == 0
    assert (tmp_path / "crashed/agent/trajectory.json", "errored rollout: Boom") in report.skipped
    assert len(read(tmp_path, include_errored=True)[0]) == 2


def test_a_damaged_trial_result_is_an_error(tmp_path):
    write(tmp_path / "agent/trajectory.json", atif_run())
    (tmp_path / "result.json").write_text('{"task_name": "build-1", "verif')
    with pytest.raises(UserError, match=r"result\.json:1"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "records", "format_name"),
    [("sessions/p/s1.jsonl", claude_run(), "claude-code"), ("chat.json", {"messages": chat()}, "openai-messages")],
)
def test_a_native_log_stands_in_for_atif_only_in_its_own_trial(tmp_path, name, records, format_name):
    for trial in ("one", "two"):
        write(tmp_path / trial / "agent/trajectory.json", atif_run())
        _result(tmp_path / trial)
    write(tmp_path / "one/agent" / name, records)
    runs, report = read(tmp_path)
    assert report.read == {format_name: 1, "atif": 1}
    assert [run.instance_id for run in runs] == ["build-1", "build-1"]


def test_outside_a_trial_atif_and_a_native_log_are_two_runs(tmp_path):
    write(tmp_path / "agent/trajectory.json", atif_run())
    write(tmp_path / "agent/s1.jsonl", claude_run())
    assert len(read(tmp_path)[0]) == 2


def test_request_dumps_are_no_further_attempts(tmp_path):
    dump = {"messages": chat()[:3], "response": completion(assistant(ANSWER))}
    _result(tmp_path / "trial")
    write(tmp_path / "trial/agent/trajectory.json", atif_run())
    write(tmp_path / "trial/agent/episode-1/debug.json", dump)
    write(tmp_path / "eval/output.jsonl", {"history": openhands()})
    write(tmp_path / "eval/llm_completions/i/1.json", dump)
    assert read(tmp_path)[1].read == {"atif": 1, "openhands": 1}


@pytest.mark.parametrize(
    ("task", "expected"), [("Fix", "org__lib-7"), ("# Task: ?", "org__lib-7"), ("# Task: x", None)]
)
def test_a_benchmaker_job_names_the_task_unless_the_prompt_does(tmp_path, task, expected):
    write(tmp_path / "org__lib-7__Zx9/agent/pi-container.log", pi_events(pi_messages(task=task)))
    assert [run.instance_id for run in read(tmp_path)[0]] == [expected]


def test_another_agents_file_is_skipped_with_its_cause(tmp_path):
    write(tmp_path / "other.json", {"messages": [user("Hi."), {"role": "assistant", "content": "Hi."}, {"kind": 1}]})
    write(tmp_path / "ours.jsonl", _row("ours"))
    runs, report = read(tmp_path)
    assert [run.instance_id for run in runs] == ["ours"]
    assert [reason.startswith(f"unreadable: {tmp_path}/other.json:1") for reason in report.unread] == [True]
