"""`play`."""

import asyncio
import os
import signal
import sys
from typing import Annotated

import typer

from replay_service.actions import Run
from replay_service.cli.printing import counted, printable
from replay_service.errors import UserError


def play(
    sandbox: Annotated[
        str, typer.Option("--sandbox", metavar="COMMAND", help="A command that gives a shell on its standard input.")
    ],
    check: Annotated[
        str | None,
        typer.Option("--check", metavar="COMMAND", help="Run this in the sandbox at the end, and exit as it does."),
    ] = None,
) -> None:
    """Run a recording's commands in a sandbox, with no agent installed.

    \b
    sweep logs/ -o out -- replay-service play --sandbox 'docker run -i --rm IMAGE bash' --check 'pytest -q'

    It plays the task that OPENAI_BASE_URL names, with the key in OPENAI_API_KEY. A sweep sets both.
    """
    url = os.environ.get("OPENAI_BASE_URL", "")
    if "/instances/" not in url:
        raise UserError("run this under `sweep`, or set OPENAI_BASE_URL to http://HOST:PORT/instances/ID/v1")
    try:
        raise typer.Exit(asyncio.run(_play(url, os.environ.get("OPENAI_API_KEY", ""), sandbox, check)))
    except asyncio.CancelledError:
        raise typer.Exit(128 + signal.SIGTERM) from None


async def _play(url: str, key: str, command: str, check: str | None) -> int:
    from replay_service.agents.common.providers import leads_to_a_model
    from replay_service.play.player import PlayingAgent
    from replay_service.play.sandbox import piped_shell

    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    ours = {name for name, value in os.environ.items() if name.endswith("KEY") and value == key}
    environment = {
        name: value for name, value in os.environ.items() if not (name in ours or leads_to_a_model(name, value))
    }
    async with piped_shell(command, environment) as shell:
        await (player := PlayingAgent(shell, url, key)).play()
        print(f"Played {counted(player.turns, 'turn')}.")
        for tool, count in player.unplayed.items():
            print(f"warning: {counted(count, 'call')} of {printable(tool)} could not be played", file=sys.stderr)
        if check is None:
            return 0
        await shell.forget()
        result = await shell.run(Run(check))
        print(printable(result.output, keep_lines=True), end="")
        return result.code or 0
