"""Starts commands under a guardian, so that nothing of them outlives us, even if we are killed."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from replay_service.secrets import Secrets

_GUARDIAN = Path(__file__).with_name("guardian.py")
COULD_NOT_START = "could not start"
_LOG_SECONDS = 1.0
_LOG_BLOCK_BYTES = 8 << 20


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
    timed_out: bool = False


@dataclass(frozen=True)
class Launcher:
    directory: Path
    timeout: float | None
    grace: float  # from SIGTERM to SIGKILL
    held: Sequence[int] = ()
    secrets: Secrets = field(default_factory=Secrets)  # they are kept out of the logs

    @asynccontextmanager
    async def run(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> AsyncIterator[Ending]:
        """Enters when the command has ended. What it left running, such as a server, lives until the block ends."""
        with tempfile.TemporaryFile(dir=log.parent) as output, log.open("wb") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            try:
                started = start_guarded(command, self.grace, self.held, cwd=self.directory, env=environment, **streams)
            except (OSError, ValueError) as error:
                started, cause = None, str(error)
            if started is None:
                yield Ending(error=f"{COULD_NOT_START} {command[0]}: {cause}")
                return
            (guardian, lifeline), copy = started, _LogCopy(output, file, self.secrets)
            with guardian, lifeline:  # leaving closes the lifeline, then waits for the guardian
                lifeline.setblocking(False)
                following = asyncio.create_task(copy.follow())
                try:
                    ending = await self._ending(lifeline, command[0])
                    following.cancel()
                    copy.rewrite()  # a verifier may read it
                    yield ending
                finally:
                    following.cancel()
                    with suppress(OSError):
                        lifeline.shutdown(socket.SHUT_WR)
                    while await _receive(lifeline):
                        pass
                    copy.rewrite()

    async def _ending(self, lifeline: socket.socket, program: str) -> Ending:
        try:
            async with asyncio.timeout(self.timeout):
                kind, _, detail = (await _receive(lifeline)).strip().partition(" ")
        except TimeoutError:
            return Ending(error=f"timed out after {self.timeout:g} s", timed_out=True)
        if kind == "exit":
            return Ending(int(detail))
        return Ending(error=f"{COULD_NOT_START} {program}: {detail}" if kind else "its guardian process was killed")


class _LogCopy:
    """A command writes to a file that has no name. Its log is a copy of that, without secrets."""

    def __init__(self, output: IO[bytes], log: IO[bytes], secrets: Secrets) -> None:
        self._output, self._log, self._secrets = output.fileno(), log, secrets
        self._copied = 0
        self._rewritten_at = 0  # the output's size

    async def follow(self) -> None:
        with suppress(OSError):  # `rewrite` reports it
            while True:
                await asyncio.sleep(_LOG_SECONDS)
                self._copy(os.fstat(self._output).st_size, whole_lines=True)

    def rewrite(self) -> None:
        """From the start, since a secret of several lines may have come in pieces."""
        if (size := os.fstat(self._output).st_size) != self._rewritten_at:
            self._log.truncate(self._log.seek(0))
            self._copied, self._rewritten_at = 0, size
            self._copy(size, whole_lines=False)

    def _copy(self, size: int, whole_lines: bool) -> None:
        while block := os.pread(self._output, max(0, min(_LOG_BLOCK_BYTES, size - self._copied)), self._copied):
            if whole_lines or self._copied + len(block) < size:  # the cut must not fall inside a key
                block = block[: block.rfind(b"\n") + 1] or (b"" if whole_lines else block)
            if not block:
                break
            self._copied += len(block)
            text = self._secrets.removed(block.decode(errors="surrogateescape"))
            self._log.write(text.encode(errors="surrogateescape"))
        self._log.flush()


async def _receive(lifeline: socket.socket) -> str:
    return (await asyncio.get_running_loop().sock_recv(lifeline, 4096)).decode(errors="replace")
