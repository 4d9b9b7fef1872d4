"""Every option of the service, declared once.

The command line, the `REPLAY_` variables, `sweep`, the fixture, `create_app` and the chart's schema derive from these.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, cast, get_args, get_origin

import msgspec

from replay_service.errors import UserError

MissPolicy = Literal["error", "stop", "forward"]
DivergencePolicy = Literal["continue", "stop", "error", "forward"]
FaultKind = Literal["429", "500", "503", "cut", "stall"]

DEFAULT_TASK_PATTERN = r"# Task:\s*(\S+)"
NAMED_FRESH_VALUES = ("dates", "uuids", "tmp", "agent")
_HOUR_MS = 3_600_000


class Option(NamedTuple):
    help: str
    metavar: str | None = None
    commands: str = "serve sweep"  # those that take it. The chart takes what `serve` does, unless `in_chart` is off
    minimum: float | None = None
    maximum: float | None = None
    short: str | None = None
    negatable: bool = False  # it also has a `--no-` form
    secret: bool = False  # it reaches a child process in the environment, never among the arguments
    in_chart: bool = True


_ALL = "serve record sweep"
_SERVERS = "serve record"
_WRITERS = "serve record import sweep"
_TIDIERS = "record import"


@dataclass(frozen=True, kw_only=True)
class Settings:
    paths: tuple[Path, ...] = ()  # none: every call goes to the upstream

    host: Annotated[str, Option("The address to listen on.", "HOST", _SERVERS, in_chart=False)] = "127.0.0.1"
    port: Annotated[
        int, Option("The port to listen on. 0 takes a free one.", "PORT", _SERVERS, 0, 65535, in_chart=False)
    ] = 9100
    workers: Annotated[
        int, Option("How many processes answer calls. Give each a core.", "N", minimum=1, maximum=256)
    ] = 1
    api_key: Annotated[
        str | None, Option("Refuse requests that lack this key.", "KEY", _SERVERS, secret=True, in_chart=False)
    ] = None

    task: Annotated[
        tuple[str, ...],
        Option(
            "Take only the tasks whose id matches, such as 'django*'. Repeatable.", "GLOB", "serve sweep inspect bench"
        ),
    ] = ()
    exclude_task: Annotated[
        tuple[str, ...],
        Option("Leave out the tasks whose id matches. Repeatable.", "GLOB", "serve sweep inspect bench"),
    ] = ()
    task_pattern: Annotated[
        str, Option("Finds a task's id in its prompt. The pattern's group is the id.", "REGEX", f"{_ALL} inspect")
    ] = DEFAULT_TASK_PATTERN
    include_errored: Annotated[
        bool, Option("Also take the runs that their harness marked as errored.", None, "serve sweep inspect import")
    ] = False
    skip_damaged: Annotated[
        bool,
        Option(
            "Skip a damaged log and go on with the others, where it would be an error.",
            None,
            "serve sweep inspect import",
        ),
    ] = False
    watch: Annotated[
        bool, Option("Take in new, changed and removed logs while serving. Damaged ones are skipped.", None, "serve")
    ] = False
    catalog: Annotated[
        Path | None,
        Option(
            "Keep the index of the logs in this file. A restart then reads only what changed, and attempts keep "
            "their numbers.",
            "FILE",
            "serve",
            in_chart=False,
        ),
    ] = None

    tokenizer: Annotated[
        str | None,
        Option(
            "Cut replies into tokens with this Hugging Face tokenizer. Default: cut at short words.", "NAME_OR_PATH"
        ),
    ] = None
    trust_remote_code: Annotated[
        bool, Option("Run code that the tokenizer's repository ships.", None, "serve sweep bench", negatable=True)
    ] = False
    inter_token_time: Annotated[
        float, Option("Time from one token to the next.", "MS", minimum=0, maximum=_HOUR_MS)
    ] = 0
    time_to_first_token: Annotated[
        float, Option("Time from the request to the first token.", "MS", minimum=0, maximum=_HOUR_MS)
    ] = 0
    timing: Annotated[
        Literal["fixed", "recorded"],
        Option("`fixed` paces replies by the two times above. `recorded` uses the times in their logs."),
    ] = "fixed"
    engine: Annotated[
        Path | None,
        Option("Pace replies as the inference server in this file would under the same load. `fit` writes it.", "FILE"),
    ] = None
    speed: Annotated[float, Option("Divide every wait by this: 2 replays twice as fast.", "X", minimum=0.001)] = 1
    jitter: Annotated[
        float,
        Option("Vary each wait at random by up to this fraction: 0.1 is 10% either way.", "F", minimum=0, maximum=1),
    ] = 0
    seed: Annotated[int, Option("The same seed gives the same jitter and the same faults.", "N")] = 0

    on_miss: Annotated[
        MissPolicy,
        Option(
            "What a call gets if no recorded turn answers it: an error, an empty reply, or the reply of --upstream."
        ),
    ] = "error"
    on_divergence: Annotated[
        DivergencePolicy,
        Option(
            "What a call gets if a tool's status, a reply or a user message is not the recorded one: "
            "the recorded turn, an empty reply, an error, or the reply of --upstream."
        ),
    ] = "continue"
    validate_observations: Annotated[
        bool, Option("Stop the agent with an empty reply when a tool's status is not the recorded one.")
    ] = False

    on_end: Annotated[
        Literal["miss", "stop"] | None,
        Option(
            "What an agent gets past the end of a recording that timed out: a miss, or a reply that stops it. "
            "Default: miss, but stop in a sweep."
        ),
    ] = None
    live_from: Annotated[
        int | None,
        Option("Replay the turns before this one, counted from 0, and send the rest to --upstream.", "TURN", minimum=0),
    ] = None
    on_repeat: Annotated[
        Literal["last", "next"] | None,
        Option("If a request was recorded several times, serve its next reply each time, or its last. Default: next."),
    ] = None
    deals: Annotated[
        str | None,
        Option(
            "Share the deal of --on-repeat next with other replicas, through Valkey or Redis: redis://HOST:6379/0.",
            "URL",
            "serve",
            secret=True,
        ),
    ] = None
    strict: Annotated[
        bool,
        Option("Answer with an error if a request differs from the recorded one in anything."),
    ] = False
    ignore: Annotated[
        tuple[str, ...],
        Option("Ignore matching text when a request is compared with a recorded one. Repeatable.", "REGEX", _ALL),
    ] = ()
    ignore_field: Annotated[
        tuple[str, ...],
        Option("Do not compare this field of a request, of a tool or of a history item. Repeatable.", "NAME"),
    ] = ()
    fresh: Annotated[
        tuple[str, ...],
        Option(
            "Values that are new in each run: dates, uuids, tmp, agent, or a pattern. They are no difference, "
            "and a reply that quotes an old one gets the new one. Repeatable. A sweep has agent, uuids and tmp.",
            "WHAT",
        ),
    ] = ()

    upstream: Annotated[
        str | None, Option("The real model's base URL, as the agent used it before.", "URL", _SERVERS)
    ] = None
    upstream_api_key: Annotated[
        str | None,
        Option("Send this key upstream in place of the agent's.", "KEY", _SERVERS, secret=True, in_chart=False),
    ] = None
    upstream_proxy: Annotated[
        str | None, Option("Reach the upstream through this HTTP proxy.", "URL", _SERVERS, secret=True)
    ] = None
    output: Annotated[
        Path | None,
        Option(
            "Record the calls to this file. If it exists, they are added to it.",
            "FILE",
            _SERVERS,
            short="-o",
            in_chart=False,
        ),
    ] = None
    redact: Annotated[
        tuple[str, ...],
        Option(
            "Treat matching text as a secret: it becomes [redacted] in all that is written or shown. Repeatable.",
            "REGEX",
            _WRITERS,
            in_chart=False,
        ),
    ] = ()
    keep_keys: Annotated[
        bool,
        Option(
            "Keep text that only looks like a key, for tasks about fake keys. Keys known to be real are still removed.",
            None,
            _WRITERS,
        ),
    ] = False
    readable: Annotated[
        bool, Option("Write indented JSON for review and for git, with no times and in a fixed order.", None, _TIDIERS)
    ] = False
    keep_timing: Annotated[bool, Option("With --readable, keep the recorded times.", None, _TIDIERS)] = False

    fault: Annotated[
        tuple[str, ...],
        Option(
            "Fail a share of the calls: 429=0.1 fails a tenth. KIND is 429, 500, 503, cut or stall. Repeatable.",
            "KIND=RATE",
        ),
    ] = ()
    stall_time: Annotated[float, Option("How long a `stall` fault pauses a reply.", "MS", minimum=0)] = 30_000
    journal: Annotated[
        Path | None,
        Option("Write a JSON line for each call to this folder, which `report` reads.", "DIR", "serve", in_chart=False),
    ] = None

    max_body_bytes: Annotated[
        int, Option("Answer 413 to a request body that is larger than this, once decompressed.", "N", _ALL, 1)
    ] = 64 << 20
    max_in_flight_bytes: Annotated[
        int, Option("Answer 503 while the request bodies that one worker holds add up to this.", "N", _ALL, 1)
    ] = 256 << 20
    cache_bytes: Annotated[int, Option("The size of each worker's cache of rendered replies.", "N", minimum=0)] = (
        64 << 20
    )
    send_timeout: Annotated[
        float, Option("Drop a client that stops reading or sending for this long.", "SECONDS", _ALL, 0.001)
    ] = 60
    shutdown_grace: Annotated[float, Option("How long replies may go on after SIGTERM.", "SECONDS", _SERVERS, 0)] = 30
    log_format: Annotated[Literal["text", "json"], Option("How log lines are written.", None, _SERVERS)] = "text"

    @classmethod
    def of(cls, paths: tuple[Path, ...] = (), /, **options: object) -> Self:
        """From options as a user gives them. None stands for the default. Raises UserError."""
        if unknown := options.keys() - OPTIONS.keys():
            raise UserError(f"there is no option {flag_of(min(unknown))}")
        given = {name: OPTIONS[name].checked(value) for name, value in options.items() if value is not None}
        settings = cls(paths=paths, **given)
        settings._check_combination()
        return settings

    @property
    def is_paced(self) -> bool:
        return bool(self.timing == "recorded" or self.time_to_first_token or self.inter_token_time or self.engine)

    @property
    def forwards(self) -> bool:
        return "forward" in (self.on_miss, self.on_divergence) or self.live_from is not None

    @property
    def fault_rates(self) -> dict[FaultKind, float]:
        return dict(map(_fault_rate, self.fault))

    def _check_combination(self) -> None:
        if sum(self.fault_rates.values()) > 1 + 1e-9:
            raise UserError("the rates of --fault add up to more than 1")
        if self.forwards and not self.upstream:
            asked = "`forward`" if self.live_from is None else "--live-from"
            raise UserError(f"{asked} needs --upstream, the base URL of a real model")
        if self.paths and (self.upstream or self.output) and not self.forwards:
            raise UserError("--upstream and --output need --on-miss forward, --on-divergence forward or --live-from")
        if self.deals and self.on_repeat == "last":
            raise UserError("--deals has no use with --on-repeat last, which deals nothing")
        if self.engine and self.workers > 1:
            raise UserError("--engine needs --workers 1: a replica is one engine. Run more replicas behind a router")
        if self.engine and (self.inter_token_time or self.time_to_first_token or self.jitter or self.timing != "fixed"):
            raise UserError(
                "--engine sets the pace: leave out --timing, --time-to-first-token, --inter-token-time and --jitter"
            )
        if self.output and self.workers > 1:
            raise UserError("--output needs --workers 1: one process sorts the calls into trajectories")


class DeclaredOption(NamedTuple):
    """One field of `Settings`."""

    name: str
    kind: Any
    default: Any
    option: Option

    @property
    def repeatable(self) -> bool:
        return get_origin(self.kind) is tuple

    @property
    def variable(self) -> str:
        return f"REPLAY_{self.name.upper()}"

    def checked(self, value: object) -> Any:
        flag, least, most = flag_of(self.name), self.option.minimum, self.option.maximum
        if self.repeatable and not isinstance(value, list | tuple):
            value = [value]
        try:
            plain = msgspec.to_builtins(value, enc_hook=str)
            checked = msgspec.convert(plain, self.kind, strict=False, dec_hook=lambda kind, text: kind(text))
        except msgspec.ValidationError as error:
            raise UserError(f"{flag} has a wrong value: {error}") from None
        if isinstance(checked, float) and not math.isfinite(checked):
            raise UserError(f"{flag} must be a finite number")
        if least is not None and checked is not None and checked < least:
            raise UserError(f"{flag} must be at least {least:g}")
        if most is not None and checked is not None and checked > most:
            raise UserError(f"{flag} must be at most {most}")
        return checked


OPTIONS = {
    field.name: DeclaredOption(field.name, get_args(field.type)[0], field.default, get_args(field.type)[1])
    for field in fields(Settings)
    if get_origin(field.type) is Annotated
}


def options_of(command: str) -> list[DeclaredOption]:
    return [declared for declared in OPTIONS.values() if command in declared.option.commands.split()]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_arguments(options: Mapping[str, object]) -> Iterator[str]:
    """Options as the words of a command line."""
    for name, value in options.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is not None and item is not False:
                yield flag_of(name) if item is True else f"{flag_of(name)}={item}"


def demo_path() -> Path:
    """In a wheel the demo is inside the package; in a checkout, beside it."""
    package = Path(__file__).parent
    packaged = package / "trajectories" / "demo.jsonl"
    return packaged if packaged.exists() else package.parent / "trajectories" / "demo.jsonl"


def _fault_rate(text: str) -> tuple[FaultKind, float]:
    kind, _, rate = text.partition("=")
    try:
        chance = float(rate)
    except ValueError:
        chance = math.nan
    if kind not in get_args(FaultKind) or not 0 <= chance <= 1:
        kinds = ", ".join(get_args(FaultKind))
        raise UserError(f"--fault {text!r} is not KIND=RATE, with a rate from 0 to 1 and a kind of {kinds}")
    return cast(FaultKind, kind), chance
