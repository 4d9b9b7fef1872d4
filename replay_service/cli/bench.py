"""`bench`."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from replay_service import jsontext
from replay_service.catalog.load import LoadReport
from replay_service.catalog.store import Catalog
from replay_service.cli.options import with_options
from replay_service.cli.printing import console, hide, printable
from replay_service.open_files import raise_open_file_limit
from replay_service.secrets import Secrets
from replay_service.settings import Settings

if TYPE_CHECKING:
    from replay_service.experiments.bench.results import Phase, Results, Spread, Times

_GAP_HELP = (
    "How long an agent waits between a reply and its next request: const:2s, uniform:1s..3s, "
    "exp:1.5s (random, with that mean) or recorded (as in the logs)."
)
_TOKENIZER_HELP = "The model's Hugging Face tokenizer. With it, bench reports how well the server's prefix cache works."


def _count(name: str, description: str, least: int = 1) -> Any:
    return typer.Option(name, help=description, metavar="N", min=least)


def _limit(name: str, what: str) -> Any:
    text = f"With --capacity: stop when the 99th percentile of the {what} is over this."
    return typer.Option(name, help=text, metavar="MS", min=0)


@with_options("bench")
def bench(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or folders of logs.")],
    url: Annotated[
        str, typer.Option("--url", metavar="URL", help="The server to test, as in http://127.0.0.1:8000/v1.")
    ],
    api_key: Annotated[
        str | None,
        typer.Option("--api-key", metavar="KEY", envvar="REPLAY_BENCH_API_KEY", help="The server's API key."),
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="Ask for this model, not the one in the logs.")
    ] = None,
    concurrent_sessions: Annotated[
        int, _count("--concurrent-sessions", "How many agents to play at the same time.")
    ] = 1,
    inter_turn_gap: Annotated[str, typer.Option("--inter-turn-gap", metavar="GAP", help=_GAP_HELP)] = "const:0s",
    max_turns: Annotated[int | None, _count("--max-turns", "Play only the first N turns of each trajectory.")] = None,
    max_trajectories: Annotated[int | None, _count("--max-trajectories", "Play only the first N trajectories.")] = None,
    max_output_tokens: Annotated[
        int | None, _count("--max-output-tokens", "Ask for replies of at most N tokens.")
    ] = None,
    warmups: Annotated[int, _count("--warmups", "Rounds to play first, without counting them.", 0)] = 1,
    runs: Annotated[int, _count("--runs", "How many times to play all the trajectories.")] = 3,
    long_history_bytes: Annotated[
        int, _count("--long-history-bytes", "Report requests of at least this size apart from shorter ones.")
    ] = 32_000,
    tokenizer: Annotated[
        str | None,
        typer.Option("--tokenizer", metavar="NAME_OR_PATH", help=_TOKENIZER_HELP),
    ] = None,
    capacity: Annotated[
        bool, typer.Option("--capacity", help="Find how many agents the server can take, by adding more in steps.")
    ] = False,
    capacity_step: Annotated[
        int | None, _count("--capacity-step", "With --capacity: add N agents at each step, instead of doubling them.")
    ] = None,
    max_sessions: Annotated[int, _count("--max-sessions", "With --capacity: stop at this many agents.")] = 1024,
    first_token_limit: Annotated[float | None, _limit("--first-token-limit", "wait for the first token")] = None,
    inter_token_limit: Annotated[float | None, _limit("--inter-token-limit", "time between tokens")] = None,
    timeout: Annotated[
        float, typer.Option("--timeout", metavar="SECONDS", min=0.001, help="Fail a call that takes longer.")
    ] = 600,
    seed: Annotated[int, typer.Option("--seed", metavar="N", help="The seed for random waits between turns.")] = 0,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON with the times of every call, not a table.")
    ] = False,
    **options: object,
) -> None:
    """Load-test a model server with the requests in your agent's logs, and time its replies.

    The server must speak Chat Completions. No agent runs and no tool is called. For a quick first try:

    \b
      replay-service bench logs/ --url http://127.0.0.1:8000/v1 --max-turns 3

    The exit status is 1 if a call in a run failed, or if --capacity found no capacity.
    """
    import uvloop
    from rich.progress import Progress

    from replay_service.experiments.bench.prompts import PromptCounter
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
    hide(Secrets.of(replace(settings, upstream=url, upstream_api_key=api_key)))
    counter = PromptCounter.load(tokenizer, settings.trust_remote_code) if tokenizer else None
    with Catalog.of(replace(settings, paths=tuple(paths)), report) as catalog:
        sessions = sessions_of(catalog, max_trajectories, max_turns, counter)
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
        _print(results, counted_prompts=counter is not None)
    if results.failed:
        raise typer.Exit(1)


def _cells(times: "Times", show: Callable[["Spread"], str]) -> list[str]:
    spreads = times.first_token, times.inter_token, times.end_to_end, times.server
    return [str(times.calls), *(show(spread) if spread else "-" for spread in spreads)]


def _print(results: "Results", counted_prompts: bool) -> None:
    from rich.table import Column, Table

    titles = "CALLS", "FIRST TOKEN", "INTER-TOKEN", "END TO END", "SERVER"
    table = Table("ms", *(Column(title, justify="right") for title in titles), box=None, pad_edge=False)
    phases = [phase for phase in results.phases if phase.kind in ("run", "step")]
    for number, phase in enumerate(phases, 1):
        name = f"run {number}" if phase.kind == "run" else f"{phase.sessions} sessions"
        table.add_row(f"{name}, median", *_cells(phase.times, lambda spread: f"{spread.p50:.1f}"))
    for name, times in results.pooled.items():
        table.add_row(
            f"{name} histories, p50 / p99", *_cells(times, lambda spread: f"{spread.p50:.1f} / {spread.p99:.1f}")
        )
    console().print(table)
    print(f"\n{results.as_recorded} of {results.pooled['all'].calls} replies are the recorded ones.")
    if resent := sum(sample.resent for phase in phases for sample in phase.samples):
        print(f"Calls sent again, and timed afresh, because the server had closed their connection: {resent}.")
    if cache := results.prefix_cache:
        share = cache.reported_tokens / cache.expected_tokens
        print(f"Prefix cache: {cache.reported_tokens} tokens reported, {cache.expected_tokens} expected ({share:.0%}).")
        if cache.estimate:
            print("That is an estimate: the tokenizer lacks the chat template that the server uses.")
    elif counted_prompts:
        print("Prefix cache: no figure, since no reply after a session's first reported cached tokens.")
    for number, phase in enumerate(phases, 1):
        _print_troubles(f"{phase.kind} {number}", phase)
    if phases[-1].kind == "step":
        print(_verdict(results.capacity, phases[-1]))


def _print_troubles(name: str, phase: "Phase") -> None:
    details = {sample.error: f" {sample.error_detail}" for sample in phase.samples if sample.error_detail}
    for error, calls in phase.errors.items():
        print(f"{name}: {calls} failed: {printable(error + details.get(error, ''))}")
    if phase.saturated:
        load_ = f"{phase.generator_cpu:.0%} of a core, its timers {phase.generator_lag_ms:.0f} ms late"
        print(f"{name}: the load generator was saturated ({load_}), so the server may be faster.")


def _verdict(capacity: int | None, last: "Phase") -> str:
    if last.unexplained:
        return f"Capacity: not found. The search stopped at {last.sessions} sessions: {printable(last.unexplained)}."
    if not last.over_limit:
        return f"Capacity: at least {capacity} sessions. No limit was reached."
    bound = "at least " if last.saturated else ""
    return f"Capacity: {bound}{capacity} sessions. At {last.sessions}: {printable(last.over_limit)}."
