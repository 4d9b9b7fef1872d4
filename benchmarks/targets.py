"""Each figure that has a target, beside the figure that it is judged against."""

from collections.abc import Iterator
from functools import partial

from cold import Shape
from other_apis import OTHER_APIS
from rig import Rig
from servers import GAP_MS, OURS, check_out, service, started
from workloads import Workload

RELEASE = "84e3997"
LEAST_TOKENS_A_SECOND = 46_000


def targets(rig: Rig) -> Iterator[dict]:
    for rows in (_lateness, _unpaced, _other_apis, _start, _memory):
        yield from rows(rig)


def attempts(rig: Rig) -> Iterator[dict]:
    """One task of 256 attempts against 256 tasks of one: the same size of logs and of requests, none asked twice."""
    many = rig.workloads.scaled(256)
    for ids in ("unique", "repeated"):
        shape = partial(Shape, turns=100, asked_of_each_run=16, reply_words=(20, 60), output_lines=3, name=ids)
        one, several = (
            rig.measured(OURS, rig.workloads.of_shape(shape(*size, unique_call_ids=ids == "unique")), None)
            for size in ((many, 1), (1, many))
        )
        work = f"CPU time of a call at {many} attempts of 100 turns, {ids} call ids"
        yield _ratio(work, "cpu_us_a_call", "µs", several, one, "at one attempt", at_most=2)


def _lateness(rig: Rig) -> Iterator[dict]:
    for streams, share in ((400, 30), (1000, 50)):
        ours = rig.measured(OURS, rig.workloads.cold, streams)
        peer = rig.measured("benchmaker", rig.workloads.hot, streams)
        work = f"Cold, {rig.workloads.scaled(streams):,} streams"
        yield _ratio(f"{work}, p99 lateness", "late_p99_ms", "ms", ours, peer, "benchmaker", at_most=1 / share)
    row = _ratio(f"{work}, tokens/s", "tokens_per_s", "", ours, peer, "benchmaker")
    least = rig.workloads.scaled(LEAST_TOKENS_A_SECOND)
    yield row | _verdict(
        f"at least {least:,} tokens/s, none early", ours["tokens_per_s"] >= least and not ours["early_ms"]
    )
    hot, work = rig.measured(OURS, rig.workloads.hot, 1000), f"Hot, {rig.workloads.scaled(1000):,} streams"
    yield _ratio(f"{work}, p99 lateness", "late_p99_ms", "ms", hot, peer, "benchmaker", at_most=1 / 50)


def _unpaced(rig: Rig) -> Iterator[dict]:
    peer = rig.measured("benchmaker", rig.workloads.hot, None)
    for work, workload, least in (("Cold", rig.workloads.cold, 1), ("Hot", rig.workloads.hot, 1.5)):
        ours = rig.measured(OURS, workload, None)
        yield _ratio(f"{work}, unpaced replies/s", "replies_per_s", "", ours, peer, "benchmaker", at_least=least)


def _other_apis(rig: Rig) -> Iterator[dict]:
    chat = rig.measured(OURS, rig.workloads.cold, 1000)
    for api in OTHER_APIS:
        ours = rig.measured(OURS, rig.workloads.cold_over(api), 1000)
        work = f"Cold over {api.title()}, {rig.workloads.scaled(1000):,} streams, p99 lateness"
        yield _ratio(work, "late_p99_ms", "ms", ours, chat, "over Chat", at_most=2)


def _memory(rig: Rig) -> Iterator[dict]:
    """One run, since loading takes long and memory hardly varies."""
    tenfold = rig.workloads.cold_tenfold
    small, large = rig.measured(OURS, rig.workloads.cold, 1000), rig.fresh_run(OURS, tenfold, 1000)
    work = f"Cold, memory at {_megabytes(tenfold)} of logs (one run)"
    yield _ratio(work, "memory_mb", "MB", large, small, f"at {_megabytes(rig.workloads.cold)}", at_most=1.5)


def _start(rig: Rig) -> Iterator[dict]:
    logs = rig.workloads.mini

    def measure(command: list[object]) -> dict:
        with started(command) as server:  # the load shows that the logs are served, and is not timed
            return {
                **rig.result_of(rig.start_load(server, logs, None, options=["-1"])),
                "ready_s": server.ready_seconds,
            }

    released = service("serve", *logs.logs, source=check_out(RELEASE, rig.scratch / "release"))
    ours, before = (rig.repeated(partial(measure, command)) for command in (service("serve", *logs.logs), released))
    work = f"Start on {len(list(logs.logs[0].iterdir()))} mini-swe-agent logs, {_megabytes(logs)}"
    yield _ratio(work, "ready_s", "s", ours, before, f"release {RELEASE}", at_most=1 / 3)


def proxy(rig: Rig) -> Iterator[dict]:
    """The recorder has core 0. Our own server stands in for the model, and shares core 1 with the load."""
    output = rig.scratch / "recording.jsonl"

    def through_recorder(upstream: str, workload: Workload) -> dict:
        output.unlink(missing_ok=True)
        with started(service("record", "--upstream", upstream, "-o", output)) as recorder:
            return rig.result_of(rig.start_load(recorder, workload, 200))

    for name, workload in (("Cold", rig.workloads.cold), ("Hot", rig.workloads.hot)):
        with started(service("serve", *workload.logs, "--inter-token-time", GAP_MS), core=1) as model:
            direct = rig.result_of(rig.start_load(model, workload, 200))
            ours = rig.repeated(partial(through_recorder, model.url, workload))
        work = f"{name} through `record`, {rig.workloads.scaled(200)} streams, median lateness"
        row = _ratio(work, "late_p50_ms", "ms", ours, direct, "without it (one run)")
        yield row | _verdict(f"under {GAP_MS / 2:g} ms", ours["late_p50_ms"] < GAP_MS / 2)


def _ratio(
    work: str,
    figure: str,
    unit: str,
    ours: dict,
    other: dict,
    other_name: str,
    at_most: float | None = None,
    at_least: float | None = None,
) -> dict:
    ratio = ours[figure] / other[figure] if other[figure] > 0 else None
    row = {
        "Work": work,
        "Ours": _amount(ours[figure], unit),
        "Beside": f"{_amount(other[figure], unit)}, {other_name}",
        "Ratio": "-" if ratio is None else _times(ratio),
        # Another generator may count less than ours.
        "Wrong or missing": ours["wrong"] + ours["errors"] + ours["starved"] if "wrong" in ours else "not checked",
        "Early tokens": ours.get("early", f"by {ours['early_ms']} ms" if ours["early_ms"] else 0),
    }
    if at_most:
        row |= _verdict(f"at most {_times(at_most)}", ratio is not None and ratio <= at_most)
    if at_least:
        row |= _verdict(f"at least {_times(at_least)}", ratio is not None and ratio >= at_least)
    return row


def _verdict(target: str, met: bool) -> dict:
    return {"Target": target, "Met": "yes" if met else "**no**"}


def _amount(value: float, unit: str) -> str:
    return (f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}").strip()


def _times(ratio: float) -> str:
    return f"1/{1 / ratio:.3g}" if 0.001 < ratio < 0.5 else f"{ratio:.3g}"


def _megabytes(workload: Workload) -> str:
    files = [file for path in workload.logs for file in (path.rglob("*.json") if path.is_dir() else [path])]
    return f"{sum(file.stat().st_size for file in files) / 1e6:,.0f} MB"
