"""`bench`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from replay_service import jsontext
from replay_service.cli.options import with_options
from replay_service.cli.printing import console, printable
from replay_service.library.index import Library, Selection
from replay_service.library.load import LoadReport, load
from replay_service.open_files import raise_open_file_limit
from replay_service.pacing.pieces import load_tokenizer
from replay_service.settings import Settings

if TYPE_CHECKING:
    from replay_service.experiments.bench.results import Results, Spread, Times


def _count(name: str, description: str, least: int = 1) -> Any:
    return typer.Option(name, help=description, metavar="N", min=least)


def _limit(name: str, what: str) -> Any:
    return typer.Option(name, help=f"With --capacity: the highest good p99 {what} time.", metavar="MS", min=0)


@with_options("bench")
def bench(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or folders of logs.")],
    url: Annotated[str, typer.Option("--url", metavar="URL", help="The base URL of a Chat Completions endpoint.")],
    api_key: Annotated[
        str | None, typer.Option("--api-key", metavar="KEY", envvar="REPLAY_BENCH_API_KEY", help="Sent as Bearer.")
    ] = None,
    model: Annotated[str | None, typer.Option("--model", metavar="NAME", help="In place of the recorded one.")] = None,
    concurrent_sessions: Annotated[int, _count("--concurrent-sessions", "Trajectories under way at once.")] = 1,
    inter_turn_gap: Annotated[
        str, typer.Option("--inter-turn-gap", metavar="GAP", help="const:2s, exp:1.5, uniform:1s..3s or recorded.")
    ] = "const:0s",
    max_turns: Annotated[int | None, _count("--max-turns", "Of each trajectory.")] = None,
    max_trajectories: Annotated[int | None, _count("--max-trajectories", "Take only the first ones.")] = None,
    max_output_tokens: Annotated[int | None, _count("--max-output-tokens", "Sent as max_tokens.")] = None,
    warmups: Annotated[int, _count("--warmups", "Rounds that are not counted.", 0)] = 1,
    runs: Annotated[int, _count("--runs", "Rounds that are counted.")] = 3,
    long_history_bytes: Annotated[int, _count("--long-history-bytes", "A request this large is long.")] = 32_000,
    tokenizer: Annotated[
        str | None,
        typer.Option("--tokenizer", metavar="NAME_OR_PATH", help="Counts the prefix that a cache should hold."),
    ] = None,
    capacity: Annotated[bool, typer.Option("--capacity", help="Add sessions until an error or a limit.")] = False,
    capacity_step: Annotated[
        int | None, _count("--capacity-step", "Sessions to add each step; else they double.")
    ] = None,
    max_sessions: Annotated[int, _count("--max-sessions", "With --capacity: the last step.")] = 1024,
    first_token_limit: Annotated[float | None, _limit("--first-token-limit", "first-token")] = None,
    inter_token_limit: Annotated[float | None, _limit("--inter-token-limit", "inter-token")] = None,
    timeout: Annotated[float, typer.Option("--timeout", metavar="SECONDS", min=0.001, help="For one call.")] = 600,
    seed: Annotated[int, typer.Option("--seed", metavar="N", help="Fixes the gaps.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON with every sample, not a table.")] = False,
    **options: object,
) -> None:
    """Play the agent's side of recorded trajectories against an endpoint, and time its replies."""
    import uvloop
    from rich.progress import Progress

    from replay_service.experiments.bench.runner import Bench, BenchPlan, Capacity
    from replay_service.experiments.bench.sessions import sessions_of

    if not capacity and (capacity_step, first_token_limit, inter_token_limit) != (None, None, None):
        raise typer.BadParameter("a step or a limit needs --capacity")
    plan = BenchPlan(
        url=url,
        api_key=api_key,
        model=model,
        sessions=concurrent_sessions,
        gap=inter_turn_gap,
        max_output_tokens=max_output_tokens,
        warmups=warmups,
        runs=runs,
        timeout=timeout,
        long_history_bytes=long_history_bytes,
        seed=seed,
        capacity=Capacity(capacity_step, max_sessions, first_token_limit, inter_token_limit) if capacity else None,
    )
    settings, report = Settings.of(**options), LoadReport()
    split = load_tokenizer(tokenizer, settings.trust_remote_code) if tokenizer else None
    with Library(load(paths, report), Selection.of(settings)) as library:
        sessions = sessions_of(library, max_trajectories, max_turns, split)
    for warning in report.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    raise_open_file_limit()
    bars = Progress(console=console(stderr=True), transient=True, disable=not sys.stderr.isatty(), refresh_per_second=2)

    def progress(title: str, calls: int) -> Callable[[], None]:
        if bars.disable:
            print(f"{title}: {calls} calls", file=sys.stderr)
        bar = bars.add_task(title, total=calls)
        return lambda: bars.advance(bar)

    with bars:
        results = uvloop.run(Bench(plan, sessions, progress).run())
    if as_json:
        sys.stdout.buffer.write(jsontext.dumps_struct(results) + b"\n")
    else:
        _print(results)
    if results.capacity == 0 or any(phase.errors for phase in results.phases if phase.kind == "run"):
        raise typer.Exit(1)


def _cells(times: "Times", show: Callable[["Spread"], str]) -> list[str]:
    spreads = times.first_token, times.inter_token, times.end_to_end, times.server
    return [str(times.calls), *(show(spread) if spread else "-" for spread in spreads)]


def _print(results: "Results") -> None:
    from rich.table import Column, Table

    titles = "CALLS", "FIRST TOKEN", "INTER-TOKEN", "END TO END", "SERVER"
    table = Table("ms", *(Column(title, justify="right") for title in titles), box=None, pad_edge=False)
    phases = [phase for phase in results.phases if phase.kind != "warm-up"]
    for number, phase in enumerate(phases, 1):
        name = f"run {number}" if phase.kind == "run" else f"{phase.sessions} sessions"
        table.add_row(f"{name}, median", *_cells(phase.times, lambda spread: f"{spread.p50:.1f}"))
    for name, times in results.pooled.items():
        table.add_row(
            f"{name} histories, p50 / p99", *_cells(times, lambda spread: f"{spread.p50:.1f} / {spread.p99:.1f}")
        )
    console().print(table)
    print(f"\n{results.as_recorded} of {results.pooled['all'].calls} replies are the recorded ones.")
    if cache := results.prefix_cache:
        share = cache.reported_tokens / cache.expected_tokens
        print(f"Prefix cache: {cache.reported_tokens} tokens reported, {cache.expected_tokens} expected ({share:.0%}).")
    for number, phase in enumerate(phases, 1):
        for error, calls in phase.errors.items():
            print(f"{phase.kind} {number}: {calls} failed: {printable(error)}")
        if phase.saturated:
            load_ = f"{phase.generator_cpu:.0%} of a core, its timers {phase.generator_lag_ms:.0f} ms late"
            print(f"{phase.kind} {number}: the load generator was saturated ({load_}), so the server may be faster.")
    if results.capacity is not None:
        last = phases[-1]
        ending = f"At {last.sessions}: {printable(last.over_limit)}." if last.over_limit else "No limit was reached."
        print(f"Capacity: {results.capacity} sessions. {ending}")
