"""The command line: options and printing, no logic."""

import sys

import typer

from replay_service.cli import bench, fit, play, recordings, reporting, run, serving, sweep
from replay_service.cli.printing import hide, printable, without_keys
from replay_service.errors import UserError
from replay_service.secrets import Secrets
from replay_service.settings import Settings

app = typer.Typer(
    help="A mock LLM that serves an agent's recorded turns back to it.\n\n"
    "To try it, run `replay-service serve`, which serves a demo. COMMAND --help describes each command.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, keys among them
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command("serve", short_help="Answer an agent's calls from its logs.")(serving.serve)
app.command("record")(serving.record)
app.command("run", short_help="Record a command's calls once, then replay them and fail on a change.")(run.run)
app.command("import", short_help="Convert logs to one file in our own format.")(recordings.import_logs)
app.command("inspect")(recordings.inspect)
app.command("sweep", cls=sweep.TakesCommand, short_help="Run an agent on every task at several concurrencies.")(
    sweep.sweep
)
app.command("play", short_help="Run a recording's commands in a sandbox, with no agent.")(play.play)
app.command("report", short_help="Show the figures of a sweep or a journal.")(reporting.report)
app.command("compare", short_help="Show what differs between two sweeps, or a sweep and recordings.")(reporting.compare)
app.command("rescore", short_help="Score a sweep's trials again with your own functions.")(reporting.rescore)
app.command("bench", short_help="Time an endpoint with recorded agents' requests.")(bench.bench)
app.command("fit", short_help="Fit an engine file to a real inference server's times.")(fit.fit)


@app.callback()
def _before_any_command() -> None:
    hide(Secrets.of(Settings()))


def main() -> None:
    sys.stdout, sys.stderr = (stream and without_keys(stream) for stream in (sys.stdout, sys.stderr))
    try:
        app(prog_name="replay-service")
    except UserError as error:
        print(f"error: {printable(str(error), keep_lines=True)}", file=sys.stderr)
        sys.exit(1)
