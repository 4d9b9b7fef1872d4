"""A sandbox that is a command which gives a shell on its standard input."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from secrets import token_hex

from replay_service.errors import UserError
from replay_service.play.shell import Shell

_MOST_BYTES = 128 << 20  # that one script may print
_LEAVING_SECONDS = 20


@asynccontextmanager
async def piped_shell(command: str, environment: Mapping[str, str]) -> AsyncIterator[Shell]:
    """It gets a session of its own, so that no recorded command reaches the user's terminal."""
    pipe, mark = asyncio.subprocess.PIPE, token_hex(16)
    process = await asyncio.create_subprocess_shell(
        command,
        stdin=pipe,
        stdout=pipe,
        env=environment,
        limit=_MOST_BYTES,
        start_new_session=True,
        # A script's background job ignores Ctrl-C, and so would every command of ours.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    stdin, stdout = process.stdin, process.stdout
    assert stdin is not None
    assert stdout is not None
    marking = f'echo {mark[:16]}""{mark[16:]}'  # in halves, in case the sandbox echoes its input

    async def send(text: str) -> str:
        with suppress(asyncio.IncompleteReadError, asyncio.LimitOverrunError, ConnectionError):
            stdin.write(f"{text}\n".encode(errors="replace"))
            await stdin.drain()
            output = await stdout.readuntil(mark.encode())
            if await stdout.readline() == b"\n":
                return output[: -len(mark)].decode(errors="replace")
        raise UserError("the sandbox has ended: --sandbox must give a shell on its standard input")

    shell = Shell(lambda script: send(f"{{ {script}\n}} </dev/null; {marking}"))
    try:
        # Scripts reach a second shell through `cat`, which sees the input end even while a command runs. So the
        # sandbox is cleaned up also if the player is killed, or no signal can reach it, as over ssh.
        await send(
            f"trap : HUP TERM PIPE; {{ echo '{marking}'; cat; {shell.killing_all}; }} | "
            f'{{ "$(command -v bash || echo sh)"; {marking} ended 2>/dev/null; }}; {shell.cleaning_up}; exit'
        )
        await shell.open()
        yield shell
    finally:
        stdin.close()
        for ending, seconds in (signal.SIGTERM, _LEAVING_SECONDS), (signal.SIGKILL, 1):
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), seconds)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, ending)
        await process.wait()
