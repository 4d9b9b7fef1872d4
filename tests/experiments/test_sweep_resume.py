import json
import os
import shutil
import signal
import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from support import catalog_of, store, task, wait_until
from sweeping import AGENT, Workplace, cli, counts, is_running

from replay_service.errors import UserError
from replay_service.experiments.recordings import Recordings, are_those_of, files_sha256
from replay_service.experiments.sweep_folder import Planned, Sweep, SweepFolder
from replay_service.settings import Settings

TASKS = [task(name) for name in "abcd"]
PLAN = {"a": "miss", "b@2": "diverge"}


def service_port(place):
    return urlsplit(place.noted("given")[0][0]["OPENAI_BASE_URL"]).port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_killed_sweep_resumes_to_the_counts_of_an_unbroken_one(tmp_path):
    unbroken = Workplace(tmp_path / "unbroken", *TASKS, plan=PLAN)
    unbroken.sweep("--concurrency-sweep=1,2,3")
    place = Workplace(tmp_path / "killed", *TASKS, plan=PLAN | {"c@2": "hang"})
    with place.sweeping("--concurrency-sweep=1,2,3") as process:
        hanging = place.hanging()
        wait_until(lambda: len(list(place.out.rglob("trial.json"))) == 7)
        with pytest.raises(UserError, match="another sweep is running"):
            place.resume()
        process.kill()
    wait_until(lambda: not any(map(is_running, hanging)) and not is_listening(service_port(place)))
    assert [level["missing"] for level in place.report()["levels"]] == [0, 1, 4]
    assert cli("report", place.out, "--fail-on=drop")[0] == 1
    with pytest.raises(UserError, match="lacks 5 trials"):
        cli("rescore", place.out, "--scorer=builtins:len")

    store(place.recordings, *TASKS[:3], task("d", tag="changed"))
    with pytest.raises(UserError, match="have changed"):
        place.resume()
    store(place.recordings, *TASKS)

    place.plan(PLAN)
    before = len(place.noted("started"))
    assert place.resume()[0] == 0
    assert sorted(place.noted("started")[before:]) == [["a", 3], ["b", 3], ["c", 2], ["c", 3], ["d", 3]]
    expected = [(1, 3, 4, 0, 0, 1, 0, 0, 13), (2, 2, 4, 0, 0, 1, 1, 0, 13), (3, 3, 4, 0, 0, 1, 0, 0, 13)]
    assert counts(place.report()) == counts(unbroken.report()) == expected
    assert counts(json.loads((place.out / "results.json").read_text())) == expected
    assert place.report()["stray_calls"] == 0

    status, output = place.resume()
    assert (status, len(place.noted("started"))) == (0, before + 5)
    assert "is complete" in output


def test_ctrl_c_leaves_no_child_and_no_verdict(tmp_path, request):
    # Tests that a script starts with `&` ignore SIGINT, and the sweep would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    place = Workplace(tmp_path, *TASKS, plan={"b": "hang"})
    with place.sweeping() as process:
        hanging = place.hanging()
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.wait(20) == 130
    assert not any(map(is_running, hanging))
    assert not is_listening(service_port(place))
    assert [line for line in (tmp_path / "output.txt").read_text().splitlines() if "--pass-env" not in line] == [
        "concurrency 1: 4 trials",
        "concurrency 1 [1/4] a: passed",
        "Interrupted. Continue with: replay-service sweep --resume out",
    ]
    assert counts(json.loads((place.out / "results.json").read_text())) == [(1, 1, 1, 0, 3, 0, 0, 0, 3)]


def test_errored_trials_run_again_and_failed_ones_do_not(tmp_path):
    place = Workplace(tmp_path, *TASKS[:2], plan={"a": "diverge", "b": "hang"})
    assert (
        place.sweep("--concurrency-sweep=2", "--timeout=1.5", "--fail-on=drop", command=["./agent", *AGENT[1:]])[0] == 1
    )
    assert [trial["error"] for trial in place.report()["trials"]] == [
        "could not start ./agent: No such file or directory"
    ] * 2

    (tmp_path / "agent").symlink_to(Path(AGENT[0]).resolve())
    place.resume()
    assert [(t["status"], t["error"]) for t in place.report()["trials"]] == [
        ("failed", None),
        ("errored", "timed out after 1.5 s"),
    ]
    assert not any(map(is_running, place.hanging()))

    place.plan({})
    _, output = place.resume()
    assert counts(place.report())[0][:4] == (2, 0, 2, 1)
    assert [run["status"] for run in place.report()["trials"][1]["reruns"]] == ["passed"]
    assert sorted(place.noted("started")) == [["a", 2], ["b", 2], ["b", 2]]
    assert "reruns:   passed" in output
    status, output = place.resume()
    assert (status, "is complete" in output) == (1, True)

    for name in ("sweep.json", "levels/2/0000-a/trial.json"):
        copy = shutil.copytree(place.out, tmp_path / name.replace("/", "-"))
        (copy / name).write_text(json.dumps({**json.loads((copy / name).read_text()), "version": 99}))
        with pytest.raises(UserError, match="version 99 is newer"):
            cli("sweep", "--resume", copy)
        (copy / name).write_text('{"format": "replay-')
        with pytest.raises(UserError, match="is damaged"):
            cli("report", copy)


def test_a_trial_whose_service_died_gets_no_verdict(tmp_path):
    place = Workplace(tmp_path, *TASKS, plan={"b": "hang"})
    with place.sweeping() as process:
        agent, _ = place.hanging()
        (journal,) = place.out.glob("journal/*.jsonl")
        os.kill(int(journal.stem.split("-")[-2]), signal.SIGKILL)  # the name holds the service's process id
        wait_until(lambda: not is_listening(service_port(place)))
        os.kill(agent, signal.SIGKILL)
        assert process.wait(20) == 1
    assert "error: the service stopped answering" in (tmp_path / "output.txt").read_text()
    assert [trial["instance"] for trial in place.report()["trials"]] == ["a"]


def test_resume_needs_a_sweep(tmp_path):
    with pytest.raises(UserError, match="holds no sweep"):
        cli("sweep", "--resume", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("version", [1, 2])
def test_a_corrected_reader_stops_no_resume_but_a_changed_file_does(tmp_path, version):
    recordings = store(tmp_path / "recordings.jsonl", task("a"))
    settings = Settings(paths=(recordings,))
    hashes = files_sha256(settings) if version == 2 else {}
    folder, warnings = SweepFolder(tmp_path), []
    folder.settings_file.touch()

    def is_accepted(instance):
        trials = [Planned(0, instance, 0, 3, True)]
        sweep = Sweep(
            id="s", settings=settings, levels=[1], command=[], directory="", trials=trials, files_sha256=hashes
        )
        with catalog_of([task("a")]) as library:
            return are_those_of(sweep, folder, Recordings(library), warnings.append)

    assert (is_accepted("a"), is_accepted("gone"), len(warnings)) == (True, False, int(version == 1))
    store(recordings, task("a", tag="new"))
    os.utime(folder.settings_file, (0, 0))
    assert not is_accepted("a")
