"""`fit`."""

import sys
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated, Any

import typer

from replay_service.cli.printing import console, printable
from replay_service.errors import UserError
from replay_service.files.atomic import write_whole
from replay_service.pacing.engine_file import FORMAT, LARGEST_LIMIT, EngineSpec

if TYPE_CHECKING:
    from replay_service.experiments.fit.runs import MeasuredRun

_UNSATURATED = "No run reached saturation, so nothing shows where the server starts to queue. Measure a heavier load."
_GUESSED = "Until then, set pool_tokens and max_sequences to the server's own: they were not fitted."


def _known(name: str, description: str) -> Any:
    return typer.Option(name, help=description, metavar="N", min=1, max=LARGEST_LIMIT)


def fit(
    paths: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The output of `bench --json`, or CSV files.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The engine file to write.")
    ] = None,
    check: Annotated[
        list[Path] | None,
        typer.Option("--check", metavar="RUN", help="Predict this run without fitting on it. Repeatable."),
    ] = None,
    engine: Annotated[
        Path | None, typer.Option("--engine", metavar="FILE", help="Fit nothing: predict the runs with this file.")
    ] = None,
    pool_tokens: Annotated[int | None, _known("--pool-tokens", "The server's KV cache. Default: fitted.")] = None,
    max_sequences: Annotated[
        int | None, _known("--max-sequences", "The requests that the server runs at once. Default: fitted.")
    ] = None,
    token_budget: Annotated[
        int | None, _known("--token-budget", "The server's tokens in a step. Default: 2048.")
    ] = None,
) -> None:
    """Fit an engine file, for `serve --engine`, to a real inference server's times.

    Give runs at several loads, one of them so heavy that the server queues. A CSV file is one run, with the columns
    start, prompt_tokens, output_tokens, first_token and duration. Times are in seconds, the last two from the request.
    """
    from replay_service.experiments.fit.fitting import is_saturated
    from replay_service.experiments.fit.runs import read_runs

    given = {"pool_tokens": pool_tokens, "max_sequences": max_sequences, "token_budget": token_budget}
    known = {key: value for key, value in given.items() if value}
    if bool(output) == bool(engine) or (engine and known):
        raise typer.BadParameter("give either -o FILE to fit, or --engine FILE and no limit to predict")
    runs, unseen = ([run for path in some for run in read_runs(path, _warn)] for some in (paths, check or ()))
    if engine:
        _print(EngineSpec.read(engine), {"predicted": runs + unseen})
    elif output:
        _check_output(output)
        spec = _fitted(runs, known)
        remarks = [f"Fitted on {printable(run.name)}" for run in runs]
        warnings = [] if any(is_saturated(spec, run) for run in runs) else [_UNSATURATED]
        warnings += [_GUESSED] if warnings and not (pool_tokens and max_sequences) else []
        write_whole(output, [spec.text(remarks + warnings).encode()])
        _print(spec, {"fitted": runs, "predicted": unseen})
        print("", *warnings, f"Wrote {printable(str(output))}.", sep="\n")


def _warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)


def _check_output(path: Path) -> None:
    """Before the wait, and so that a slip of the hand cannot replace a measurement."""
    try:
        if not path.parent.is_dir():
            raise UserError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_file() and path.stat().st_size and f'"{FORMAT}"'.encode() not in path.read_bytes():
            raise UserError(f"{path} exists and is no engine file, so it is not replaced")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _fitted(runs: list["MeasuredRun"], known: dict[str, int]) -> EngineSpec:
    from replay_service.experiments.fit.fitting import fit_engine

    errors: dict[str, list[float]] = {}
    with console(stderr=True).status("Fitting") as status:

        def progress(stage: str, error: float) -> None:
            (tried := errors.setdefault(stage, [])).append(error)
            line = f"Fitting {stage}: try {len(tried)}, least error {min(tried):.1%}"
            status.update(line)
            if not sys.stderr.isatty() and len(tried) % 100 == 1:
                print(line, file=sys.stderr)

        return fit_engine(runs, known, progress)


def _print(spec: EngineSpec, runs_by_use: dict[str, list["MeasuredRun"]]) -> None:
    from rich.table import Column, Table

    from replay_service.experiments.fit.fitting import Spreads, is_saturated
    from replay_service.experiments.fit.simulation import simulate

    titles = "FIRST TOKEN", "ENGINE", "ERROR", "TOKEN GAP", "ENGINE", "ERROR"
    columns = (Column(title, justify="right", no_wrap=True) for title in titles)
    table = Table(Column("Medians, ms", overflow="fold"), *columns, "", box=None, pad_edge=False)
    for use, runs in runs_by_use.items():
        for run in runs:
            cells = []
            for pair in zip(Spreads.of(run.requests), Spreads.of(simulate(spec, run.requests)), strict=True):
                measured, predicted = map(median, pair)
                cells += [f"{measured * 1000:.1f}", f"{predicted * 1000:.1f}", f"{predicted / measured - 1:+.0%}"]
            table.add_row(printable(run.name), *cells, use + ", saturated" * is_saturated(spec, run))
    console().print(table)
