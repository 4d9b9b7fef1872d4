"""Codex's scripts are played only where their calls can be told without running them."""

import pytest

from replay_service.actions import Patch, Run, Start
from replay_service.agents.codex import PROFILE
from replay_service.agents.common.playing import Use
from replay_service.trajectory import Message

COMPLETED = "Script completed\nWall time 0.3 seconds\nOutput:\n"


def actions_of(script):
    return PROFILE.playing.actions_of(Use("exec", {"input": script}, COMPLETED))


@pytest.mark.parametrize(
    ("script", "actions"),
    [
        ("// it's\nconst r = await tools.exec_command({cmd: 'a \\'\\x41\\n', workdir: `d`,});", [Run("a 'A\n", "d")]),
        ("const cmd = `a \\${b}`; await tools.exec_command({cmd}); if (1) text('tools')", [Run("a ${b}")]),
        ('await Promise.all([tools.apply_patch("p"), tools.exec_command({"cmd": "a"})])', [Patch("p"), Run("a")]),
        ("await tools.exec_command({cmd: 'a', yield_time_ms: 250})", [Start("0", "a", seconds=0.25)]),
        ("await tools.update_plan({plan: [{step: 'a'}, {step: 'b'}]})", []),
    ],
)
def test_calls_with_constants_are_played(script, actions):
    assert actions_of(script) == actions


@pytest.mark.parametrize(
    "script",
    [
        "if (x) await tools.exec_command({cmd: 'a'})",
        "x && await tools.exec_command({cmd: 'a'})",
        "for (const n of [1, 2]) await tools.exec_command({cmd: 'a'})",
        "/* tools.exec_command({cmd: 'a'}) */",
        "await tools.exec_command({cmd: 'rm -r /' + name})",
        "await tools.exec_command({cmd: `rm -r /${name}`})",
        "const cmd = 'rm -r /' + name; await tools.exec_command({cmd})",
        "await tools['exec_command']({cmd: 'a'})",
        "await tools.exec_command({cmd: 'a'",
        "await tools.unknown({})",
    ],
)
def test_no_other_is(script):
    assert actions_of(script) is None


def test_a_script_has_the_status_of_its_first_failure():
    printed = "".join(f'{{"chunk_id":"00aaff","wall_time_seconds":0.1,"exit_code":{n},"output":""}}' for n in (0, 2, 1))
    texts = COMPLETED + printed, COMPLETED + "output", "Script failed\nWall time"
    assert [str(PROFILE.status_of(Message("tool", text), "exec")) for text in texts] == ["exit 2", "None", "error"]
