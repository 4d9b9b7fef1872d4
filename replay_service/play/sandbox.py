"""A sandbox is whatever runs a shell script. This one is a command that gives a shell on its standard input."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from secrets import token_hex

from replay_service.errors import UserError

Sandbox = Callable[[str], Awaitable[str]]  # runs a script, and gives what it printed

_MOST_BYTES = 128 << 20  # that one script may print
_LEAVING_SECONDS = 5


@asynccontextmanager
async def piped(command: str, environment: Mapping[str, str]) -> AsyncIterator[Sandbox]:
    """It gets a session of its own, so that no recorded command reaches the user's terminal."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_shell(
        command, stdin=pipe, stdout=pipe, env=environment, limit=_MOST_BYTES, start_new_session=True
    )
    stdin, stdout = process.stdin, process.stdout
    assert stdin is not None
    assert stdout is not None

    async def run(script: str) -> str:
        mark = token_hex(16)
        try:
            stdin.write(f"{{ {script}\n}} </dev/null; echo {mark[:16]}''{mark[16:]}\n".encode(errors="replace"))
            await stdin.drain()
            return (await stdout.readuntil(f"{mark}\n".encode()))[: -len(mark) - 1].decode(errors="replace")
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError, ConnectionError):
            raise UserError("the sandbox has ended: --sandbox must give a shell on its standard input") from None

    try:
        # `leave` is set by the first script. It also runs if the player is killed, since the input then ends.
        await run("trap 'eval \"$leave\"' EXIT; trap exit HUP TERM PIPE")
        yield run
    finally:
        stdin.close()
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _LEAVING_SECONDS if ending == signal.SIGKILL else 1)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, ending)
        await process.wait()
