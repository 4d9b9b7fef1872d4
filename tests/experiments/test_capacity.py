"""Where throughput stops growing, and what is slower. The fleets are simulated, and their folders written directly."""

import json
import random

import pytest
from msgspec.structs import replace
from sweeping import cli

from replay_service.experiments.statistics import time_change
from replay_service.experiments.sweep_folder import HostSample, HostSamples, Planned, Sweep, SweepFolder, Trial
from replay_service.files.journal import JournalCall
from replay_service.settings import Settings

SECONDS = {"start": 2, "agent": 4, "verify": 2}


def fleet(path, serial=None, room=99, host=None, levels=(1, 2, 4, 16), seconds=SECONDS, longest=1, seed=0):
    """A `serial` phase runs one trial at a time. Above `room` trials, agents slow down, and the host reads `host`."""
    folder, noise = SweepFolder(path), random.Random(seed)
    planned = [Planned(number, f"t{number}", 0, 1, True, 1.0) for number in range(16)]
    folder.journal.mkdir(parents=True)
    sweep = Sweep(id="s", settings=Settings(), levels=list(levels), command=[], directory="", job=True, trials=planned)
    sweep.save(folder.settings_file)
    for level in levels:
        workers, lock_free = [1000.0] * level, 0
        for plan in planned:
            workers.sort()
            now, phases = workers[0], {}
            for phase, length in seconds.items():
                begin = max(now, lock_free) if phase == serial else now
                stretch = max(1, level / room) * (longest if plan.number == 0 else 1) if phase == "agent" else 1
                phases[phase] = now, begin + length * stretch * noise.uniform(0.85, 1.15)
                now = phases[phase][1]
                lock_free = now if phase == serial else lock_free
            known = {"run": "s-1", "instance": plan.instance, "attempt": 0}
            called = phases["agent"][0]
            call = JournalCall(**known, turn=0, api="chat", outcome="hit", started=called, ended=called, completed=True)
            times = {"started": workers[0], "ended": now, "phases": phases, "calls": [call]}
            folder.save_trial(
                plan, Trial(**known, **times, concurrency=level, number=plan.number, status="passed", reward=1.0)
            )
            workers[0] = now
        idle = dict.fromkeys(HostSample.__struct_fields__[2:], 0) | {"cpu": 0.2, "memory": 0.3}
        sample = HostSample(1000, max(workers), **idle | (host if level > room else {}))
        HostSamples([sample]).save(folder.host_file(level, "s-1"))
    return path


def capacity(path):
    found = json.loads(cli("report", path, "--json")[1])["capacity"]
    return found["finding"], found["concurrency"], found["phase"], found["resource"]


@pytest.mark.parametrize(
    ("bound", "expected", "words"),
    [
        ({"room": 2, "host": {"cpu": 0.99}}, ("knee", 2, "agent", "cpu"), "bound by this host's CPU"),
        ({"room": 2, "host": {"cpu": 0.99, "memory": 0.97}}, ("knee", 2, "agent", "memory"), "bound by memory"),
        ({"room": 2, "host": {"disk": 0.95}}, ("knee", 2, "agent", "disk"), "bound by this host's disk"),
        ({"serial": "start"}, ("knee", 4, "start", None), "at concurrency 4, bound by the start"),
        ({"serial": "verify"}, ("knee", 4, "verify", None), "bound by the verifier"),
        ({}, ("growing", 16, None, None), "still grows at concurrency 16"),
        ({"longest": 20}, ("unknown", None, None, None), "too few to keep it busy"),
    ],
)
def test_the_report_leads_with_what_binds_a_fleet(tmp_path, bound, expected, words):
    seconds = {"start": 0.5, "agent": 7, "verify": 0.5} if "room" in bound else SECONDS
    assert capacity(fleet(tmp_path, seconds=seconds, **bound)) == expected
    status, output = cli("report", tmp_path, "--fail-on=slower")
    assert words in output.splitlines()[0]
    assert status == (expected[0] == "knee")
    assert max(len(line) for line in output.splitlines() if "CONCURRENCY" in line) <= 100


@pytest.mark.parametrize(
    ("broken", "expected"),
    [
        ({"status": "failed", "reward": 0.0, "exception": "MemoryError"}, ("knee", 4, None, "memory")),
        (
            {"status": "errored", "reward": None, "error": "no slot", "failed_phase": "start"},
            ("knee", 4, "start", None),
        ),
    ],
)
def test_trials_that_load_breaks_are_no_throughput(tmp_path, broken, expected):
    for path in sorted(fleet(tmp_path).glob("levels/16/*/trial.json"))[4:]:
        replace(Trial.read(path), **broken).save(path)
    assert capacity(tmp_path) == expected


def test_a_cpu_that_other_programs_fill_is_not_blamed(tmp_path):
    for path in fleet(tmp_path, serial="start").glob("levels/*/host-*.json"):
        HostSamples([replace(sample, cpu=1.0) for sample in HostSamples.read(path).samples]).save(path)
    assert capacity(tmp_path) == ("knee", 4, "start", None)
    assert "Other programs kept this host's CPU full" in cli("report", tmp_path)[1]
    (path,) = tmp_path.glob("levels/16/host-*.json")
    HostSamples([replace(sample, cpu_pressure=0.9) for sample in HostSamples.read(path).samples]).save(path)
    assert capacity(tmp_path)[-1] == "cpu"


def test_compare_finds_a_slower_phase_and_takes_noise_for_none(tmp_path):
    a, again = (fleet(tmp_path / str(seed), levels=[4], seed=seed) for seed in (1, 2))
    assert cli("compare", a, again, "--fail-on=slower,changed")[0] == 0
    slow = fleet(tmp_path / "slow", levels=[4], seconds=SECONDS | {"start": 4})
    status, output = cli("compare", a, slow, "--fail-on=slower", "--json")
    assert (status, [time["change"] for time in json.loads(output)["phases"]]) == (1, ["slower", None, None])
    assert cli("compare", slow, a, "--fail-on=slower")[0] == 0


def test_one_level_with_no_recorded_phases_cannot_pass_as_not_slower(tmp_path):
    assert cli("report", fleet(tmp_path, levels=[4]), "--fail-on=slower")[0] == 1


def test_few_times_must_differ_by_more():
    assert [time_change([(2, 3)] * count) for count in (1, 4, 40)] == [0, 0, 1]
    assert (time_change([(0.3, 20)]), time_change([(20, 0.3)]), time_change([(0.01, 0.2)] * 99)) == (1, -1, 0)
