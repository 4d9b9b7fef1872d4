"""`report`, `compare` and `rescore`."""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast, get_args

import typer

from replay_service.cli.printing import counted, printable
from replay_service.cli.tables import print_comparison, print_report, print_table
from replay_service.errors import UserError

if TYPE_CHECKING:
    from replay_service.experiments.report.figures import Report
    from replay_service.experiments.sweep_folder import Condition


FailOn = Annotated[
    list[str] | None,
    typer.Option(
        "--fail-on",
        metavar="WHAT,...",
        help="Exit with 1 on any of these: changed (a trial's verdict is not the recorded one), miss, divergence, "
        "drop (accuracy falls as concurrency rises), failure (a trial failed), "
        "slower (a phase takes longer than in the recording, or than at the lowest level).",
    ),
]

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
AsHtml = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write one self-contained page.")]


def report(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A sweep's folder, or one that `serve --journal` wrote.")
    ],
    as_json: AsJson = False,
    html: AsHtml = None,
    fail_on: FailOn = None,
) -> None:
    """Show the figures of a sweep or a journal, and where each trial first went wrong."""
    from replay_service.experiments.report import page
    from replay_service.experiments.report.figures import report_of

    failing, found = conditions(fail_on), report_of(folder)
    if html:
        _write_page(html, page.render(found))
    if as_json:
        sys.stdout.buffer.write(found.encode())
    elif not html:
        print_report(found)
    exit_on_failures(found, failing)


def compare(
    first: Annotated[Path, typer.Argument(metavar="A", help="A sweep's folder, or recordings in any format.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="The sweep or the recordings to compare with A.")],
    as_json: AsJson = False,
    html: AsHtml = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(
            "--fail-on",
            metavar="WHAT,...",
            help="Exit with 1 on any of these: changed (a verdict differs), slower (a phase or a command is, in B), "
            "miss, divergence (B has more).",
        ),
    ] = None,
) -> None:
    """Show which verdicts differ between A and B and why, and which phases and commands got slower or faster."""
    from replay_service.experiments.compare import comparison, words

    failing, found = conditions(fail_on, words.CONDITIONS), comparison.compare(first, second)
    if html:
        _write_page(html, words.page(found))
    if as_json:
        sys.stdout.buffer.write(found.encode())
    elif not html:
        print_comparison(found)
    _exit_for(words.failures(found, failing))


def _write_page(path: Path, page: str) -> None:
    from replay_service.files.atomic import write_whole

    if path.suffix in (".json", ".jsonl") or (path.exists() and not _is_page(path)):
        raise UserError(f"--html would replace {path}, which is not HTML: name a file such as report.html")
    write_whole(path.resolve(), [page.encode()])
    print(f"Wrote {printable(str(path))}.", file=sys.stderr)


def _is_page(path: Path) -> bool:
    """An empty file, as `mktemp` makes it, counts as one."""
    if not path.is_file():
        return False
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            start = file.read(1024)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    return not start or start.lstrip().lower().startswith(("<!doctype html", "<html"))


def rescore(
    source: Annotated[Path, typer.Argument(metavar="DIR", help="A finished sweep, or recordings in any format.")],
    scorers: Annotated[
        list[str],
        typer.Option(
            "--scorer",
            metavar="MODULE:FUNCTION",
            help="A function that takes a trial as a dict, and returns a number or a dict of numbers. Repeatable.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="A new or empty folder for the scores. Default: DIR-rescore-N."
        ),
    ] = None,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", metavar="N", min=1, help="Score only the first N trials.")
    ] = None,
    repeats: Annotated[int, typer.Option("--repeats", "-r", metavar="N", min=1, help="Score each trial N times.")] = 1,
    concurrency: Annotated[
        int,
        typer.Option("--concurrency", "-c", metavar="N", min=1, max=4096, help="How many scorer calls run at once."),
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
    print_table(["SCORER", "NAME", "CONCURRENCY", "TRIALS", "MEAN", "REPEAT STDEV", "ERRORS"], rows, text_columns=2)
    if summary.first_error:
        warn(f"failed calls are in no mean. The first: {summary.first_error}")
    copied = f", {summary.errored_trials} of them errored and not scored" if summary.errored_trials else ""
    print(f"\nWrote {counted(summary.trials, 'trial')} to {printable(str(folder))}{copied}.")


def conditions(texts: list[str] | None, known: Collection[str] = ()) -> list["Condition"]:
    from replay_service.experiments.sweep_folder import Condition

    known = known or get_args(Condition)
    names = [name.strip() for text in texts or [] for name in text.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"--fail-on takes {', '.join(known)}, not {unknown[0]!r}")
    return cast(list[Condition], names)


def exit_on_failures(found: "Report", failing: Collection["Condition"]) -> None:
    from replay_service.experiments.report import findings

    _exit_for(findings.failures(found, failing))


def _exit_for(reasons: list[str]) -> None:
    if reasons:
        sys.stdout.flush()
        print(f"failed: {printable('; '.join(reasons))}", file=sys.stderr)
        raise typer.Exit(1)


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else printable(str(value))
