from support import task, wait_until
from sweeping import AGENT, Workplace, counts, is_running

HARNESS = [*AGENT, "--job"]
TASKS = [task(name) for name in "abcd"]


def test_verdicts_come_from_the_harness_and_resume_asks_only_for_what_is_lacking(tmp_path):
    place = Workplace(tmp_path, *TASKS, plan={"a@4": "diverge", "b@4": "crash", "c@4": "silent"})
    _, output = place.sweep("--job", "--attempts=2", "--concurrency-sweep=1,4", command=HARNESS)
    assert counts(place.report()) == [(1, 8, 8, 0, 0, 0, 0, 0, 24), (4, 3, 8, 3, 0, 0, 2, 0, 24)]
    assert "b: EnvironmentStartTimeoutError" in output
    assert "c: the harness exited with 0 and left no result" in output

    place.plan({})
    assert place.resume()[1].count("reruns:   passed") == 3
    assert place.noted("started")[16:] == [["c", 4], ["c", 4], ["b", 4]]
    assert counts(place.report())[1][:7] == (4, 3, 8, 3, 0, 0, 2)


def test_a_killed_job_keeps_its_finished_trials(tmp_path):
    place = Workplace(tmp_path, *TASKS, plan={"b": "diverge", "c": "hang"})
    with place.sweeping("--job", command=[*HARNESS, "unrecorded"]) as process:
        hanging = place.hanging()
        wait_until(lambda: len(list(place.out.rglob("trial.json"))) == 2)
        process.kill()
    place.plan({})
    _, output = place.resume()
    assert not any(map(is_running, hanging))
    assert [name for name, _ in place.noted("started")] == ["a", "b", "c", "c", "d", "unrecorded"]
    assert counts(place.report()) == [(1, 3, 4, 0, 0, 1, 1, 0, 13)]
    assert place.report()["levels"][0]["mean_reward"] == 0.75
    assert "are not counted: 1, such as unrecorded" in output


def test_attempts_are_dealt_and_a_resume_deals_them_all_again(tmp_path):
    attempts = task("a", 2, " wrong", reward=0.0), task("a", 4, reward=1.0)
    place = Workplace(tmp_path, *attempts, plan={"a": "crash"})
    place.sweep("--job", command=HARNESS)
    assert [trial["status"] for trial in place.report()["trials"]] == ["errored", "passed"]
    place.plan({})
    place.resume()
    first, second = place.report()["trials"]
    assert (first["status"], [run["reward"] for run in first["reruns"]]) == ("errored", [0])
    assert (second["reward"], second["changed"], second["calls"], second["reruns"]) == (1, False, 4, [])
