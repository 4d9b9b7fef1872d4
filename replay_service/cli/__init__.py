"""The command line: options and printing, no logic."""

import sys

import typer

from replay_service.cli import bench, recordings, reporting, serving, sweep
from replay_service.errors import UserError

app = typer.Typer(
    help="Serves a coding agent's recorded model turns back to it, byte-exact and on time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, keys among them
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command("serve")(serving.serve)
app.command("record")(serving.record)
app.command("import")(recordings.import_logs)
app.command("inspect")(recordings.inspect)
app.command("sweep", cls=sweep.TakesCommand, short_help="Run an agent on every task at several concurrencies.")(
    sweep.sweep
)
app.command("report", short_help="Show the figures of a sweep or a journal.")(reporting.report)
app.command("compare", short_help="Show what differs between two sweeps, or a sweep and recordings.")(reporting.compare)
app.command("rescore")(reporting.rescore)
app.command("bench", short_help="Time an endpoint with recorded agents' requests.")(bench.bench)


def main() -> None:
    try:
        app(prog_name="replay-service")
    except UserError as error:
        from replay_service.cli.printing import printable

        print(f"error: {printable(str(error), keep_lines=True)}", file=sys.stderr)
        sys.exit(1)
