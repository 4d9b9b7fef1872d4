"""`sweep`."""

import math
import os
import re
import shlex
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from replay_service.cli import reporting
from replay_service.cli.options import with_options
from replay_service.cli.printing import hide, printable
from replay_service.cli.tables import print_report
from replay_service.errors import UserError
from replay_service.secrets import Secrets
from replay_service.settings import OPTIONS, Settings

if TYPE_CHECKING:
    from replay_service.experiments.sweep_folder import Sweep, SweepFolder

_COMMAND = "replay_service.command"
_INTERRUPTED = 130
_HARBOR = "harbor"  # its profile, and its program
_OTHER_PACES = ("time_to_first_token", "inter_token_time", "engine")
_UPSTREAM = ("upstream", "upstream_api_key", "upstream_proxy")
_TAKEN_BY_RESUME = ("resume", "redact", "pass_env", *_UPSTREAM)  # and what its file names as unsaved


class TakesCommand(TyperCommand):
    """The parser drops `--`, and could then not tell the paths from the command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])


def _own(name: str, metavar: str | None, description: str, *aliases: str, **settings: Any) -> Any:
    """Not read from the environment, where REPLAY_ATTEMPTS and the like are what a sweep tells its commands."""
    return typer.Option(name, *aliases, metavar=metavar, help=description, **settings)


@with_options("sweep", timing="recorded")  # the timeouts that a sweep keeps were set for that pace
def sweep(
    context: typer.Context,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH... -- COMMAND", help="Files or folders of logs, and the command that runs one trial."
        ),
    ] = None,
    levels: Annotated[
        str,
        _own("--concurrency-sweep", "N,N,...", "How many trials run at once. All trials run at each of these levels."),
    ] = "1",
    output: Annotated[Path | None, _own("--output", "DIR", "A new or empty folder for the results.", "-o")] = None,
    resume: Annotated[
        Path | None,
        _own("--resume", "DIR", "Run the missing and errored trials of the sweep in DIR, with its saved options."),
    ] = None,
    verify: Annotated[
        str | None,
        _own("--verify", "COMMAND", "Run this after the agent, with no shell. The trial passes if it exits with 0."),
    ] = None,
    job: Annotated[
        bool, _own("--job", None, "COMMAND is a harness: it runs once for each level, and starts the trials itself.")
    ] = False,
    harbor: Annotated[
        bool, _own("--harbor", None, "PATH is a Harbor job: run it again. Arguments after -- go to `harbor run`.")
    ] = False,
    play: Annotated[
        bool, _own("--play", None, "With --harbor: run the recorded commands, with no agent installed.")
    ] = False,
    attempts: Annotated[
        int | None,
        _own(
            "--attempts",
            "N",
            "Run N trials of each task, repeating its recordings. Default: each recording once.",
            min=1,
        ),
    ] = None,
    n_tasks: Annotated[int | None, _own("--n-tasks", "N", "Take only the first N tasks.", min=1)] = None,
    timeout: Annotated[
        float | None,
        _own("--timeout", "SECONDS", "Stop the agent, the verifier or the harness after this long.", min=0.001),
    ] = None,
    pass_env: Annotated[
        list[str] | None,
        _own(
            "--pass-env",
            "NAME,...",
            "Let the agent inherit this variable, even if it is a provider's key, address or switch. Repeatable.",
        ),
    ] = None,
    fail_on: reporting.FailOn = None,
    reachable_host: Annotated[
        str | None,
        _own("--reachable-host", "HOST", "The name by which trials in containers or elsewhere reach this machine."),
    ] = None,
    host: Annotated[
        str | None, _own("--host", "HOST", "The address to listen on. Default: loopback, or all with --reachable-host.")
    ] = None,
    port: Annotated[int, _own("--port", "PORT", "The port to listen on. 0 takes a free one.", min=0, max=65535)] = 0,
    upstream: Annotated[str | None, _own("--upstream", "URL", "The real model's base URL, for --live-from.")] = None,
    upstream_api_key: Annotated[str | None, _own("--upstream-api-key", "KEY", "The real model's API key.")] = None,
    upstream_proxy: Annotated[
        str | None, _own("--upstream-proxy", "URL", "Reach the real model through this HTTP proxy.")
    ] = None,
    **options: Any,
) -> None:
    """Run an agent on every recorded task at each concurrency, and show where the result changes.

    \b
    sweep logs/ --concurrency-sweep 1,5,25 -o out -- ./run-agent.sh
    sweep jobs/my-job --harbor --concurrency-sweep 1,5,25 -o out

    A trial is one run of the agent on one task. COMMAND runs one trial, in this directory and with no shell. Its
    environment points OpenAI's, Anthropic's and Gemini's clients at the replay. REPLAY_INSTANCE_ID names the task,
    REPLAY_PROMPT_FILE holds its text, and REPLAY_TRIAL_DIR is an empty folder to work in. Replies come at their
    recorded pace, unless --timing or a token time is given.

    With --job, COMMAND runs each task in REPLAY_TASKS_FILE (one id a line) REPLAY_ATTEMPTS times, REPLAY_CONCURRENCY at
    once. It leaves Harbor's result.json files, or verifiers' log, in REPLAY_JOB_DIR.
    """
    from replay_service.cli.progress import sweep_progress
    from replay_service.experiments.sweep import run as sweeps
    from replay_service.experiments.sweep_folder import Sweep, SweepFolder, listening_host

    command, passed = context.meta[_COMMAND], _variable_names(pass_env)
    given = {name: context.params[name] for name in _UPSTREAM}
    real_model: dict[str, Any] = {
        name: value or os.environ.get(OPTIONS[name].variable) or None for name, value in given.items()
    }
    hide(Secrets.of(Settings(**real_model, redact=tuple(options["redact"] or ()), keep_keys=options["keep_keys"])))
    if resume:
        folder = SweepFolder(resume)
        planned = _resumed(context, folder)
        again = {name: options[name] or () for name in ("redact", "ignore")}
        again |= {"command": command, "verify": _words(verify) if verify is not None else ()}
        run = partial(sweeps.resume, folder, restore=partial(_restored, again, real_model, passed))
    elif play and not harbor:
        raise UserError(
            "--play needs --harbor. For another sandbox: sweep PATH -- replay-service play --sandbox COMMAND"
        )
    elif not (paths and output and (command or harbor)):
        lacking = "PATH" if not paths else "-o DIR" if not output else "`-- COMMAND`"
        raise UserError(f"{lacking} is missing: sweep PATH... --concurrency-sweep 1,5,25 -o DIR -- COMMAND...")
    else:
        if harbor:
            _check_harbor(job)
            job, command = True, [_HARBOR, *command]
        _check(job, verify, timeout, reachable_host)
        if not _is_given(context, "timing") and any(_is_given(context, name) for name in _OTHER_PACES):
            options["timing"] = "fixed"
        options["on_end"] = options["on_end"] or "stop"
        options["fresh"] = list(dict.fromkeys(["agent", "uuids", "tmp", *(options["fresh"] or ())]))
        options["on_repeat"] = options["on_repeat"] or ("next" if job else None)
        if options["tokenizer"] and Path(options["tokenizer"]).exists():  # a resume may start in another directory
            options["tokenizer"] = Path(options["tokenizer"]).resolve()
        options["engine"] = options["engine"] and options["engine"].absolute()
        settings = Settings.of(**options, **real_model, host=host or listening_host(reachable_host), port=port)
        if any(given.values()) and not settings.forwards:
            raise UserError("--upstream needs --live-from, --on-miss forward or --on-divergence forward")
        folder = SweepFolder(output)
        planned = Sweep(
            id=token_hex(4),
            settings=replace(settings, paths=tuple(path.absolute() for path in paths)),
            levels=_levels(levels),
            command=command,
            directory=str(Path.cwd()),
            verify=None if verify is None else _words(verify),
            job=job,
            harness=_HARBOR if harbor else None,
            play=play,
            attempts=attempts,
            n_tasks=n_tasks,
            timeout=timeout,
            reachable_host=reachable_host,
            pass_env=passed,
            fail_on=reporting.conditions(fail_on),
        )
        run = partial(sweeps.start, planned, folder)
    shown = printable(shlex.quote(str(resume or output)))
    try:
        with sweep_progress() as progress:
            result = run(progress=progress)
    except KeyboardInterrupt:
        advice = f" Continue with: replay-service sweep --resume {shown}"
        print(f"Interrupted.{advice if folder.settings_file.exists() else ''}", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    if result.was_complete:
        print("This sweep is complete: there is nothing to resume.\n")
    print_report(result.report)
    print(f"\nFor timelines and outputs side by side: replay-service report {shown} --html report.html")
    reporting.exit_on_failures(result.report, planned.fail_on)


def _is_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _resumed(context: typer.Context, folder: "SweepFolder") -> "Sweep":
    sources = {name: context.get_parameter_source(name) for name in context.params if name not in _TAKEN_BY_RESUME}
    typed = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    typed |= {"command"} if context.meta[_COMMAND] else set()
    if typed - (folder.sweep().unsaved.keys() if folder.settings_file.exists() else set()):
        raise UserError("--resume takes no other option, path or command: the sweep's folder holds its settings")
    return folder.sweep()


def _restored(again: dict[str, Any], real_model: dict[str, Any], passed: list[str], saved: "Sweep") -> "Sweep":
    from replay_service.experiments.sweep.unsaved import restored

    saved.settings, saved.pass_env = replace(saved.settings, **real_model), [*saved.pass_env, *passed]
    return restored(saved, again | {"command": [_HARBOR, *again["command"]]} if saved.harness else again)


def _variable_names(texts: list[str] | None) -> list[str]:
    names = [name.strip() for text in texts or [] for name in text.split(",")]
    if not all(re.fullmatch(r"[A-Za-z_]\w*", name) for name in names):  # not quoted: it may be NAME=KEY
        raise UserError("--pass-env takes the names of variables, with no value and no pattern")
    return names


def _check_harbor(job: bool) -> None:
    if job:
        raise UserError("--job does not go with --harbor: one runs your own command, the other runs Harbor")
    if not shutil.which(_HARBOR):
        raise UserError("--harbor runs the `harbor` on PATH, and there is none")


def _check(job: bool, verify: str | None, timeout: float | None, reachable_host: str | None) -> None:
    if job and verify is not None:
        raise UserError("--verify does not go with --job or --harbor: the harness's results hold the verdicts")
    if timeout is not None and not math.isfinite(timeout):
        raise UserError("--timeout must be a finite number")
    if reachable_host is not None and not re.fullmatch(r"[\w.-]+|[0-9a-fA-F.]*(:[0-9a-fA-F.]*){2,}", reachable_host):
        raise UserError(f"--reachable-host takes a name or an address with no scheme or port, not {reachable_host!r}")


def _levels(text: str) -> list[int]:
    levels = [int(part) if re.fullmatch(r"\s*[0-9]{1,6}\s*", part) else 0 for part in text.split(",")]
    if 0 in levels or len(set(levels)) < len(levels):
        raise UserError(f"--concurrency-sweep takes different whole numbers from 1, such as 1,5,25, not {text!r}")
    return levels


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UserError(f"--verify cannot be split into words: {error}") from None
    if not words:
        raise UserError("--verify is empty")
    # `true && false` would run `true`, and pass.
    if operator := next((word for word in words if word in ("&&", "||", "|") and f" {word} " in command), None):
        raise UserError(f"--verify runs with no shell, so `{operator}` would be an argument: use sh -c '...'")
    return words
