"""A Harbor environment that needs no container engine. Harbor's own Python imports this.

Each command runs under bubblewrap with the trial's folder as its root. tmux outlives the command that starts it, and
later commands reach it by its socket in the trial's /tmp.
"""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

from harbor.agents.installed.mini_swe_agent import MiniSweAgent
from harbor.environments.base import BaseEnvironment, ExecResult


class Sandbox(BaseEnvironment):
    """Its faults: `remove` a file, in every trial or `only_every` so many; and delay a command that holds `slow`.

    `broken` has a fault for each task, as in `sum=hang+north=readonly+south=nostart`.
    """

    starts = 0

    def __init__(self, *arguments, remove=None, only_every=1, slow=None, broken="", mounts_from_host="", **options):
        super().__init__(*arguments, **options)
        self._remove, self._only_every, self._slow = remove, only_every, slow
        self._fault = dict(pair.partition("=")[::2] for pair in broken.split("+")).get(self.environment_dir.parent.name)
        self._mounts = ["/usr", "/etc", *filter(None, mounts_from_host.split(":"))]

    @staticmethod
    def type():
        return "sandbox"

    def _validate_definition(self):
        """There is no image."""

    async def start(self, force_build):
        self._root = Path(tempfile.mkdtemp(prefix="sandbox-"))
        shutil.copytree(self.environment_dir / "files", self._root / "work")
        for folder in "tmp", "root", "logs/agent", "logs/verifier", "logs/artifacts":
            (self._root / folder).mkdir(parents=True)
        for link in "bin", "lib", "lib64":
            (self._root / link).symlink_to(Path("usr", link))
        if self._fault == "nostart":
            raise RuntimeError("no slot is free")
        if self._fault == "hang":  # whoever reads it waits for a writer
            (self._root / "work/numbers.txt").unlink()
            os.mkfifo(self._root / "work/numbers.txt")
        if self._remove and (doomed := self._root / "work" / self._remove).exists():
            Sandbox.starts += 1
            if Sandbox.starts % self._only_every == 0:
                doomed.unlink()

    async def stop(self, delete):
        await self.exec("tmux kill-server")
        shutil.rmtree(self._root, ignore_errors=True)

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        if self._slow and self._slow in command:
            await asyncio.sleep(3)
        path = os.pathsep.join(f"{mount}/bin" for mount in self._mounts)
        variables = {"PATH": path, "HOME": "/root", "SHELL": "/bin/bash", **(self._merge_env(env) or {})}
        walls = ["--bind", self._root, "/", "--dev-bind", "/dev", "/dev", "--ro-bind", "/proc", "/proc"]
        walls += [word for mount in self._mounts for word in ("--ro-bind", mount, mount)]
        walls += ["--ro-bind", self._root / "work", "/work"] if self._fault == "readonly" else []
        walls += ["--tmpfs", "/logs/verifier"] if self._fault == "noreward" else []
        walls += ["--unshare-uts", "--hostname", self._root.name.replace("_", "-"), "--chdir", cwd or "/work"]
        # tmux would keep a pipe open.
        with tempfile.NamedTemporaryFile() as output:
            streams = {"stdin": asyncio.subprocess.DEVNULL, "stdout": output, "stderr": output}
            shell = await asyncio.create_subprocess_exec(
                "bwrap", *walls, "bash", "-c", command, env=variables, **streams
            )
            status = await asyncio.wait_for(shell.wait(), timeout_sec)
            return ExecResult(stdout=Path(output.name).read_text(errors="replace"), stderr="", return_code=status)

    def _copy(self, source, target):
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        if Path(source).is_dir():
            shutil.copytree(source, target, dirs_exist_ok=True)
        else:
            shutil.copy(source, target)

    async def upload_file(self, source_path, target_path):
        self._copy(source_path, f"{self._root}/{target_path}")

    async def upload_dir(self, source_dir, target_dir):
        self._copy(source_dir, f"{self._root}/{target_dir}")

    async def download_file(self, source_path, target_path):
        self._copy(f"{self._root}/{source_path}", target_path)

    async def download_dir(self, source_dir, target_dir):
        self._copy(f"{self._root}/{source_dir}", target_dir)


class InstalledMini(MiniSweAgent):
    async def install(self, environment):
        """It is mounted from the host."""
