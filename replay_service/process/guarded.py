"""Starts commands under a guardian, so that nothing of them outlives us, even if we are killed."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_GUARDIAN = Path(__file__).with_name("guardian.py")
COULD_NOT_START = "could not start"


def start_guarded(
    command: Sequence[str | os.PathLike[str]], grace: float, held: Sequence[int], **settings: Any
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """The guardian and its lifeline. It keeps the descriptors in `held` open until all of the command has ended."""
    ours, theirs = socket.socketpair()
    with theirs, ExitStack() as on_error:
        on_error.enter_context(ours)
        arguments = [str(theirs.fileno()), str(grace), ",".join(map(str, held))]
        guardian = subprocess.Popen(
            [sys.executable, "-I", "-S", _GUARDIAN, *arguments, *command],
            pass_fds=[theirs.fileno(), *held],
            start_new_session=True,
            **settings,
        )
        on_error.pop_all()
    return guardian, ours


@dataclass(frozen=True)
class Ending:
    exit_code: int | None = None  # negative: the signal that ended it
    error: str | None = None  # why there is no exit code


@dataclass(frozen=True)
class Launcher:
    directory: Path
    timeout: float | None
    grace: float  # from SIGTERM to SIGKILL
    held: Sequence[int] = ()

    @asynccontextmanager
    async def run(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> AsyncIterator[Ending]:
        """Enters when the command has ended. What it left running, such as a server, lives until the block ends."""
        with log.open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            try:
                started = start_guarded(command, self.grace, self.held, cwd=self.directory, env=environment, **streams)
            except (OSError, ValueError) as error:
                started, cause = None, str(error)
        if started is None:
            yield Ending(error=f"{COULD_NOT_START} {command[0]}: {cause}")
            return
        guardian, lifeline = started
        with guardian, lifeline:  # leaving closes the lifeline, then waits for the guardian
            lifeline.setblocking(False)
            try:
                yield await self._ending(lifeline, command[0])
            finally:
                with suppress(OSError):
                    lifeline.shutdown(socket.SHUT_WR)
                while await _receive(lifeline):
                    pass

    async def _ending(self, lifeline: socket.socket, program: str) -> Ending:
        try:
            async with asyncio.timeout(self.timeout):
                kind, _, detail = (await _receive(lifeline)).strip().partition(" ")
        except TimeoutError:
            return Ending(error=f"timed out after {self.timeout:g} s")
        if kind == "exit":
            return Ending(int(detail))
        return Ending(error=f"{COULD_NOT_START} {program}: {detail}" if kind else "its guardian process was killed")


async def _receive(lifeline: socket.socket) -> str:
    return (await asyncio.get_running_loop().sock_recv(lifeline, 4096)).decode(errors="replace")
