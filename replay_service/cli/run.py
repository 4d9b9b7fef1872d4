"""`run`: what pytest's marker does for a test, round a command in any language."""

import os
import signal
import subprocess
from pathlib import Path
from typing import Annotated, Literal

import typer

from replay_service.cli.options import with_options
from replay_service.errors import UserError

_OPTIONS = ("fresh", "ignore", "ignore_field", "redact", "keep_keys", "upstream_api_key", "upstream_proxy")
_SIGNALLED = 128  # plus the signal, as a shell has it


@with_options("run", also=_OPTIONS)
def run(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The recording.")],
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="The application, or its tests.")],
    record: Annotated[
        Literal["once", "new", "all", "none"] | None,
        typer.Option(help="When to record. Default: once, but none where CI is set.", show_default=False),
    ] = None,
    upstream: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[API=]URL",
            help="Where to record from, for all APIs or for one: openai, anthropic or gemini. Repeatable. "
            "Default: where the SDK would have gone.",
        ),
    ] = None,
    play_all: Annotated[bool, typer.Option(help="Fail unless each call is made as often as recorded.")] = True,
    **options: object,
) -> None:
    """Run COMMAND with its model calls recorded to FILE on the first run, and replayed after that.

    It exits with 1 if a request changed, or a call was added or left out, even if COMMAND catches the error.
    Otherwise it exits as COMMAND does. FILE is written only if all went well.
    """
    from replay_service.testing.failures import with_flags  # the web stack is slow to import
    from replay_service.testing.service import serving

    arguments = {**options, "record": record or "once", "upstream": _upstream(upstream or []), "play_all": play_all}
    try:
        with serving([file], arguments, is_asked=record is not None) as service:
            if status := _status_of(command, {**os.environ, **service.environment}):
                problem = service.problem("during")
                raise AssertionError(problem) if problem else typer.Exit(status)
            if service.is_recording and not service.calls:
                raise UserError("the command made no model call here: let it take its base URL from the environment")
    except AssertionError as failure:
        raise UserError(with_flags(str(failure))) from None


def _upstream(given: list[str]) -> str | dict[str, str] | None:
    by_api = {api: url for api, _, url in (each.partition("=") for each in given) if url and api.isalpha()}
    if len(by_api) < len(given) and given[1:]:
        raise UserError("give --upstream one URL, or API=URL once for each API")
    return by_api or next(iter(given), None)


def _status_of(command: list[str], environment: dict[str, str]) -> int:
    try:
        child = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise UserError(f"cannot run {command[0]}: {error.strerror}") from None
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        child.send_signal(number)

    handlers = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        status = child.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if status < 0 or (received and not status):  # a run that was cut short is not saved
        return _SIGNALLED + (-status or received[0])
    return status
