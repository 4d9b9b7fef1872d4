"""Each action, in bubblewrap."""

import asyncio
import signal

import pytest
from bubblewrap import files_of, in_shell, needs_bubblewrap, sandbox_of

from replay_service.actions import CUT, Edit, Feed, Patch, Read, Run, Search, Splice, Start, Type, Write
from replay_service.errors import UserError
from replay_service.play.player import PlayingAgent

pytestmark = needs_bubblewrap
WITHOUT_BASH = ("sh", "--ro-bind", "/dev/null", "/usr/bin/bash")


def do(folder, *actions, shell=("bash",)):
    async def work(opened):
        return [await PlayingAgent(opened, "", "").carry_out([action]) for action in actions]

    return [(result.code, result.output) for result in in_shell(sandbox_of(folder, "/repo", *shell), work)]


@pytest.mark.parametrize("shell", [("bash",), ("sh",), WITHOUT_BASH])
def test_a_shell_keeps_only_what_its_agent_keeps(tmp_path, shell):
    change, show = "mkdir -p d; cd d; export A=1", Run('echo "$PWD:$A"; cat; exit 3')
    steps = Run(change), show, Run(change, keeps="directory"), show, Run(change, keeps="all"), show, Run("'")
    results = do(tmp_path, *steps, Write("f", "x"), Start("1", "read a; echo $a"), Feed("1", "b\n", 20), shell=shell)
    assert results[1:6:2] == [(3, "/repo:\n"), (3, "/repo/d:\n"), (3, "/repo/d/d:1\n")]
    assert (results[6][0], results[-1], files_of(tmp_path)) == (2, (0, "b\n"), {"d/d/f": b"x"})


def test_paths_and_contents_are_data(tmp_path):
    name, text = "-n $(touch a) `touch b` '\"\n;*", "-%s \\n $(touch c) ' \0 é\r\nEOF\n" * 1500
    results = do(tmp_path, Write(name, text), Read(name), Search(name, "'; touch d; '"), Read("$(touch e)"))
    assert [code for code, _ in results] == [0, 0, 0, 1]
    assert (results[1][1], files_of(tmp_path)) == (text, {name: text.encode()})


def test_an_edit_changes_all_or_nothing(tmp_path):
    (tmp_path / "f").write_bytes(b"a\xff\r\nb \r\nb\r\n")
    failing = Edit("f", [("a", "x", 1), ("b", "y", 1)]), Edit("f", [("b\nb", "y", 1)]), Edit("g", [("a", "x", 1)])
    others = (Edit("f", [change], "typography") for change in (("b\nb", "c\nc", 1), ("c", "d", None)))
    results = do(tmp_path, *failing, Write("f", "", overwrites=False), *others)
    assert [code for code, _ in results] == [1, 1, 1, 1, 0, 0]
    assert files_of(tmp_path) == {"f": b"a\xff\r\nd\r\nd\r\n"}


@pytest.mark.parametrize(
    ("action", "text"),
    [
        (Splice("f", 1, 1, "i\n"), b"a\ni\nb\n"),
        (Edit("f", [("a", "b", 1), ("b", "c", 1)], "typography", is_in_turn=False), b"b\r\nc\r\n"),
        (Edit("f", [("a", "", 1)], takes_newline=True), b"b\n"),
        (Patch("*** Begin Patch\n*** Update File: f\n@@\n a\n-b\n+c\n*** End Patch"), b"a\r\nc\r\n"),
    ],
)
def test_each_editor_has_its_own_rules(tmp_path, action, text):
    (tmp_path / "f").write_bytes(b"a\r\nb\r\n")
    assert (do(tmp_path, action), files_of(tmp_path)) == ([(0, "")], {"f": text})


def test_a_patch_changes_all_or_nothing(tmp_path):
    (tmp_path / "f").write_text("one\nx\ntwo\nx\n")
    (tmp_path / "old").touch()
    good = "*** Add File: d/new\n+n\n*** Delete File: old\n*** Update File: f\n*** Move to: g\n@@ two\n-x\n+y\n"
    patches = [f"*** Begin Patch\n{body}*** End Patch" for body in (good + "@@\n-z\n", good)]
    assert [code for code, _ in do(tmp_path, *map(Patch, patches))] == [1, 0]
    assert files_of(tmp_path) == {"d/new": b"n\n", "g": b"one\nx\ntwo\ny\n"}


def test_only_a_lasting_shell_keeps_its_own_variables_and_a_failed_commands_directory(tmp_path):
    change, show = "A=1; f() { echo $A $PWD; }; cd /usr; rm -rf /tmp/*; false", Run("f || pwd")
    results = do(tmp_path, Run(change, keeps="directory"), show, Run(change, keeps="all"), show)
    assert [(code, output.splitlines()[-1]) for code, output in results[1::2]] == [(0, "/repo"), (0, "1 /usr")]


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_a_terminal_takes_keys(tmp_path, shell, request):
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a background job
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    typed = "cd /tmp; )\n", "echo 1 >/repo/up; sleep 99\n", "C-c", "read a\n", "word\n", "echo $a >/repo/f\n"
    first, second, *rest = (Type(keys, 0.05) for keys in typed)
    waits = [Run(f"until [ -s {name} ]; do sleep 0.05; done", timeout=20) for name in ("up", "f")]
    do(tmp_path, first, second, waits[0], *rest, waits[1], shell=(shell,))
    assert files_of(tmp_path)["f"] == b"word\n"


def test_time_and_output_are_bounded_and_nothing_is_left(tmp_path):
    (tmp_path / "tmp").mkdir()
    steps = Run("sleep 99 & echo a; sleep 99", timeout=0.1), Run("seq 200000"), Run("sleep 99 &"), Start("1", "cat")
    late, long, *_ = do(tmp_path, *steps, shell=("bash", "--bind", tmp_path / "tmp", "/tmp"))
    assert late == (124, "a\n")
    assert (len(long[1]), long[1][-7:]) == (200_000 + len(CUT), "200000\n")
    assert list((tmp_path / "tmp").iterdir()) == []


def test_all_ends_with_the_input_though_the_sandbox_goes_on(tmp_path):
    """As over ssh: no signal arrives, a command is still running, and a daemon has left its process group."""
    looking = "bash; for n in $(seq 50); do grep -aqs ^sleep.9 /proc/*/cmdline || exec touch clean; sleep 0.1; done"

    async def work(shell):
        running = asyncio.create_task(shell.run(Run("setsid sh -c 'touch up; exec sleep 99' & sleep 99")))
        while not (tmp_path / "up").exists():
            await asyncio.sleep(0.01)
        running.cancel()

    in_shell(sandbox_of(tmp_path, "/repo", looking, "sh", "-c"), work)
    assert (tmp_path / "clean").exists()


def test_a_shell_that_is_killed_is_an_error(tmp_path):
    with pytest.raises(UserError, match="the sandbox has ended"):
        do(tmp_path, Run("kill -s KILL $(cut -d' ' -f4 /proc/$PPID/stat)"))


def test_a_command_that_gives_no_shell_is_an_error():
    with pytest.raises(UserError, match="must give a shell"):
        in_shell("true", None)
