"""The options that several commands share. Each is also an environment variable: REPLAY_ and its name."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_args

import typer

from replay_service.server.settings import FaultKind


def option(name: str, description: str, *aliases: str, **settings: Any) -> Any:
    variable = "REPLAY_" + name.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return typer.Option(name, *aliases, help=description, envvar=variable, show_envvar=False, **settings)


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter("it must be a finite number")
    return value


def number(name: str, metavar: str, description: str, **limits: float) -> Any:
    return option(name, description, metavar=metavar, callback=_finite, **{"min": 0, **limits})


def demo_path() -> Path:
    """In a wheel the demo is inside the package; in a checkout, beside it."""
    package = Path(__file__).parents[1]
    packaged = package / "trajectories" / "demo.jsonl"
    return packaged if packaged.exists() else package.parent / "trajectories" / "demo.jsonl"


def parse_faults(texts: list[str]) -> tuple[tuple[FaultKind, float], ...]:
    rates: dict[FaultKind, float] = {}
    for text in texts:
        kind, _, rate = text.partition("=")
        try:
            chance = float(rate)
        except ValueError:
            chance = math.nan
        if kind not in get_args(FaultKind) or not 0 <= chance <= 1:
            kinds = ", ".join(get_args(FaultKind))
            raise typer.BadParameter(
                f"{text!r} is not KIND=RATE, with a rate from 0 to 1 and a kind of {kinds}", param_hint="--fault"
            )
        rates[cast(FaultKind, kind)] = chance
    if sum(rates.values()) > 1 + 1e-9:
        raise typer.BadParameter("the rates add up to more than 1", param_hint="--fault")
    return tuple(rates.items())


Tasks = Annotated[list[str] | None, option("--task", "Take only instance ids that match. Repeatable.", metavar="GLOB")]
ExcludedTasks = Annotated[
    list[str] | None, option("--exclude-task", "Leave out instance ids that match. Repeatable.", metavar="GLOB")
]
TaskPattern = Annotated[
    str, option("--task-pattern", "Finds the instance id in the task message, as its group.", metavar="REGEX")
]
IncludeErrored = Annotated[bool, option("--include-errored", "Also take rollouts that their harness marks as errored.")]

Tokenizer = Annotated[
    str | None,
    option("--tokenizer", "A Hugging Face tokenizer. Without it a built-in splitter serves.", metavar="NAME_OR_PATH"),
]
TrustRemoteCode = Annotated[
    bool, option("--trust-remote-code/--no-trust-remote-code", "Run code that the tokenizer's repository ships.")
]
InterTokenTime = Annotated[float, number("--inter-token-time", "MS", "Time from one token to the next.", max=3_600_000)]
TimeToFirstToken = Annotated[
    float, number("--time-to-first-token", "MS", "Time from the request to the first token.", max=3_600_000)
]
TimingSource = Annotated[
    Literal["fixed", "recorded"], option("--timing", "recorded: each turn's own times, where its log has them.")
]
Speed = Annotated[float, number("--speed", "X", "Divide all waits by this.", min=0.001)]
Jitter = Annotated[float, number("--jitter", "F", "Vary each wait by up to this fraction, either way.", max=1)]
Seed = Annotated[int, option("--seed", "Fixes the jitter and the faults.", metavar="N")]
ValidateObservations = Annotated[
    bool, option("--validate-observations", "Serve an empty stop when a tool's status differs from the recording.")
]
Faults = Annotated[
    list[str] | None,
    option("--fault", "Fail this share of calls with 429, 500, 503, cut or stall. Repeatable.", metavar="KIND=RATE"),
]
