"""Real pi and a real shell, over ten tasks whose model turns are scripted here."""

import os
from pathlib import Path

import pytest
from real_agents import SEARCH_PATH
from support import BASH, result, trajectory, turn, user
from sweeping import Workplace, cli, counts

pytestmark = pytest.mark.agents

INSTALL = """
if [ -n "$SANDBOX_IS_FULL" ]; then echo 'Collecting packages'; echo 'error: No space left on device'; exit 28; fi
echo 'Collecting packages'; echo 'Installed 3 packages'; touch installed
"""


def scripted(number):
    """The eighth task, which starts while seven others run, is the only one that installs anything."""
    name, installs = f"demo__task-{number}", number == 7
    commands = [
        ("ls", "install.sh\n"),
        ("sh install.sh", "Collecting packages\nInstalled 3 packages\n") if installs else ("touch installed", ""),
        (f"echo {name} | tee answer", f"{name}\n"),
    ]
    steps = [user(f"# Task: {name}\nWrite your task's id to a file.")]
    for step, (command, output) in enumerate(commands):
        call_id = f"call_{number}_{step}"
        steps += [turn("", call_id, command=command, tools=(BASH,)), result(call_id, output or "(no output)")]
    return trajectory(*steps, turn("The file is written."), agent="pi")


def sweep_pi(path, monkeypatch, **variables):
    for name in set(os.environ) - {"PATH"}:
        monkeypatch.delenv(name)
    for name, value in {"PATH": SEARCH_PATH, "LANG": "C.UTF-8", **variables}.items():
        monkeypatch.setenv(name, value)
    place = Workplace(path, *map(scripted, range(10)))
    (path / "repo").mkdir()
    (path / "repo/install.sh").write_text(INSTALL)
    verify = """sh -c 'cd "$REPLAY_TRIAL_DIR/repo" && test -f installed && grep -qx "$REPLAY_INSTANCE_ID" answer'"""
    options = "--concurrency-sweep=1,2,8", "--timeout=120", "--fail-on=miss,divergence,drop", "--inter-token-time=2"
    return place, *place.sweep(*options, "--verify", verify, command=[Path(__file__).with_name("pi_trial.sh")])


def test_pi_passes_every_task_at_every_level(tmp_path, monkeypatch):
    place, status, output = sweep_pi(tmp_path, monkeypatch)
    print(output)
    assert counts(place.report()) == [(level, 10, 10, 0, 0, 0, 0, 0, 40) for level in (1, 2, 8)]
    assert [level["peak_concurrency"] for level in place.report()["levels"]] == [1, 2, 8]
    assert status == 0


def test_a_sandbox_that_fails_above_four_shows_at_eight(tmp_path, monkeypatch):
    place, status, output = sweep_pi(tmp_path, monkeypatch, SANDBOX_SLOTS="4")
    print(output)
    table = output[output.index("CONCURRENCY  ACCURACY") :]
    assert [line.split()[:5] for line in table.splitlines()[1:4]] == [
        ["1", "100.0%", "10/10", "0", "0"],
        ["2", "100.0%", "10/10", "0", "0"],
        ["8", "90.0%", "9/10", "0", "1"],
    ]
    assert status == 1
    assert (
        "at concurrency 8, demo__task-7, turn 2, with the result of turn 1: "
        "tool 'bash' gave exit 28, but exit 0 in the recording: sh install.sh"
    ) in cli("report", place.out)[1]
