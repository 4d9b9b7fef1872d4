"""`report` and `rescore`."""

import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast, get_args

import typer

from replay_service.cli.printing import counted, printable
from replay_service.errors import UserError

if TYPE_CHECKING:
    from replay_service.experiments.report.figures import Report
    from replay_service.experiments.sweep_folder import Condition

_MOST_LISTED = 10
_LONGEST_COMMAND = 200

FailOn = Annotated[
    list[str] | None,
    typer.Option(
        "--fail-on", metavar="WHAT,...", help="Exit with 1 on a miss, divergence, drop (in accuracy) or failure."
    ),
]


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A sweep's folder, or that of --journal.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    html: Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write one self-contained page.")] = None,
    fail_on: FailOn = None,
) -> None:
    """Show the figures of a sweep or a journal, and where each trial first went wrong."""
    from replay_service.experiments.report import page
    from replay_service.experiments.report.figures import report_of
    from replay_service.files.atomic import write_whole

    failing, found = conditions(fail_on), report_of(folder)
    if html:
        if html.suffix in (".json", ".jsonl") or (html.exists() and not html.is_file()):
            raise UserError(f"--html would replace {html}: name a file such as report.html")
        write_whole(html.resolve(), [page.render(found).encode()])
        print(f"Wrote {printable(str(html))}.", file=sys.stderr)
    if as_json:
        sys.stdout.buffer.write(found.encode())
    elif not html:
        print_report(found)
    exit_on_failures(found, failing)


def rescore(
    source: Annotated[Path, typer.Argument(metavar="DIR", help="A finished sweep, or recordings in any format.")],
    scorers: Annotated[
        list[str], typer.Option("--scorer", metavar="MODULE:FUNCTION", help="Takes a trial as a dict. Repeatable.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="New or empty. Default: DIR-rescore-N.")
    ] = None,
    limit: Annotated[int | None, typer.Option("--limit", "-n", metavar="N", min=1, help="The first N trials.")] = None,
    repeats: Annotated[int, typer.Option("--repeats", "-r", metavar="N", min=1, help="Score each N times.")] = 1,
    concurrency: Annotated[
        int, typer.Option("--concurrency", "-c", metavar="N", min=1, max=4096, help="Scorer calls at once.")
    ] = 1,
) -> None:
    """Run your scorers over saved trials, with no agent and no sandbox."""
    from replay_service.experiments.rescore import run as rescoring

    def warn(text: str) -> None:
        print(f"warning: {printable(text)}", file=sys.stderr)

    folder, summary = rescoring.rescore(source, scorers, output, limit, repeats, concurrency, warn)
    rows = [
        [_cell(value) for value in (r.scorer, r.name, r.concurrency, r.trials, r.mean, r.repeat_stdev, r.errors)]
        for r in summary.scores
    ]
    _print_table(["SCORER", "NAME", "CONCURRENCY", "TRIALS", "MEAN", "REPEAT STDEV", "ERRORS"], rows, text_columns=2)
    if summary.first_error:
        warn(f"failed calls are in no mean. The first: {summary.first_error}")
    copied = f", {summary.errored_trials} of them errored and not scored" if summary.errored_trials else ""
    print(f"\nWrote {counted(summary.trials, 'trial')} to {printable(str(folder))}{copied}.")


def conditions(texts: list[str] | None) -> list["Condition"]:
    from replay_service.experiments.sweep_folder import Condition

    names = [name.strip() for text in texts or [] for name in text.split(",")]
    if unknown := [name for name in names if name not in get_args(Condition)]:
        raise UserError(f"--fail-on takes {', '.join(get_args(Condition))}, not {unknown[0]!r}")
    return cast(list[Condition], names)


def print_report(found: "Report") -> None:
    from replay_service.experiments.report import findings

    _print_table(findings.COLUMNS, [findings.cells(level) for level in found.levels])
    print(f"\n{findings.headline(found)}")
    for line in [*_trial_lists(found), *(["", "Notes:"] if found.notes else []), *(f"  {n}" for n in found.notes)]:
        print(printable(line))


def exit_on_failures(found: "Report", failing: Collection["Condition"]) -> None:
    from replay_service.experiments.report import findings

    if reasons := findings.failures(found, failing):
        sys.stdout.flush()
        print(f"failed: {printable('; '.join(reasons))}", file=sys.stderr)
        raise typer.Exit(1)


def _trial_lists(found: "Report") -> Iterator[str]:
    from replay_service.experiments.report.findings import name_of, turn_of, verdict_of

    titles = "First divergences", "First misses", "Stopped short", "Failed", "Errored"
    lists: dict[str, list[str]] = {title: [] for title in titles}
    for trial in found.trials:
        name = f"  at {trial.concurrency}, {name_of(trial)}"
        for title, incident in ("First divergences", trial.first_divergence), ("First misses", trial.first_miss):
            if incident:
                command = incident.command or ""
                command = command[:_LONGEST_COMMAND] + "…" * (len(command) > _LONGEST_COMMAND)
                lists[title].append(f"{name}, {turn_of(incident)}: {incident.cause}{command and ': '}{command}")
        log = f"; see {trial.log}" if trial.log else ""
        if trial.status == "failed":
            lists["Failed"].append(f"{name}: {verdict_of(trial)}{log}")
        if trial.error:
            lists["Errored"].append(f"{name}: {trial.error}{log}")
        elif trial.stopped_short:
            lists["Stopped short"].append(f"{name}: {trial.turns} of {trial.recorded_turns} turns")
    for title, lines in lists.items():
        if lines:
            yield from ["", f"{title}:", *lines[:_MOST_LISTED]]
        if more := lines[_MOST_LISTED:]:
            yield f"  and {len(more)} more, in --json and --html"


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def _print_table(columns: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 0) -> None:
    """Not Rich's, which cuts figures short on a narrow terminal."""
    widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
    for row in [columns, *rows]:
        cells = enumerate(zip(row, widths, strict=True))
        print("  ".join(cell.ljust(width) if n < text_columns else cell.rjust(width) for n, (cell, width) in cells))
