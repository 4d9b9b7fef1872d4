"""A sandbox with no network and a cap on memory, which can write only to one folder."""

import asyncio
import os
import shlex
import shutil

import pytest

from replay_service.play.player import PlayingAgent
from replay_service.play.sandbox import piped_shell

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


def sandbox_of(folder, place="/repo", shell="bash", *more):
    walls = ["bwrap", "--unshare-all", "--ro-bind", "/usr", "/usr", "--ro-bind", "/etc", "/etc", "--dev", "/dev"]
    walls += [word for link in ("bin", "lib", "lib64") for word in ("--symlink", f"usr/{link}", f"/{link}")]
    walls += ["--proc", "/proc", "--size", str(1 << 28), "--tmpfs", "/tmp", "--bind", folder, place, "--chdir", place]
    return f"ulimit -v 2000000; exec {shlex.join(map(str, [*walls, *more, shell]))}"


def in_shell(sandbox, work):
    async def run():
        environment = {"PATH": f"/usr/local/bin:{os.defpath}", "PYTHONDONTWRITEBYTECODE": "1", "LANG": "C.UTF-8"}
        async with piped_shell(sandbox, environment) as shell:
            return await work(shell)

    return asyncio.run(run())


def play(url, sandbox, key=""):
    async def work(shell):
        await (player := PlayingAgent(shell, url, key)).play()
        return player

    return in_shell(sandbox, work)


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
