"""`serve` and `record`."""

import gc
import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal
from urllib.parse import quote

import typer

from replay_service.cli import options
from replay_service.cli.options import number, option
from replay_service.cli.printing import counted, printable
from replay_service.errors import UserError
from replay_service.matching.library import Selection
from replay_service.matching.task import DEFAULT_TASK_PATTERN
from replay_service.pacing.script import Pace
from replay_service.server import logs
from replay_service.server.settings import DivergencePolicy, MissPolicy, Settings

if TYPE_CHECKING:
    from replay_service.server.service import Service

_DEFAULT = Settings()
_UPSTREAM = "The base URL that the agent used before, with or without /v1."

Host = Annotated[str, option("--host", "The address to listen on.", metavar="HOST")]
Port = Annotated[int, option("--port", "0 takes a free one.", metavar="PORT", min=0, max=65535)]
ApiKey = Annotated[str | None, option("--api-key", "Require this key, as Bearer or x-api-key.", metavar="KEY")]
UpstreamApiKey = Annotated[
    str | None, option("--upstream-api-key", "Send this key upstream in place of the agent's.", metavar="KEY")
]
MaxBodyBytes = Annotated[int, option("--max-body-bytes", "Answer 413 past this, inflated.", metavar="N", min=1)]
SendTimeout = Annotated[float, number("--send-timeout", "SECONDS", "Drop a client that stops reading.", min=0.001)]
ShutdownGrace = Annotated[float, number("--shutdown-grace", "SECONDS", "After SIGTERM, the time to finish replies.")]
LogFormat = Annotated[Literal["text", "json"], option("--log-format", "How log lines are written.")]


def serve(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PATH...]", envvar="REPLAY_PATHS", show_envvar=False, help="Files or folders of logs."),
    ] = None,
    host: Host = _DEFAULT.host,
    port: Port = _DEFAULT.port,
    workers: Annotated[int, option("--workers", "Processes that serve.", metavar="N", min=1, max=256)] = 1,
    api_key: ApiKey = None,
    task: options.Tasks = None,
    exclude_task: options.ExcludedTasks = None,
    task_pattern: options.TaskPattern = DEFAULT_TASK_PATTERN,
    include_errored: options.IncludeErrored = False,
    tokenizer: options.Tokenizer = None,
    trust_remote_code: options.TrustRemoteCode = False,
    inter_token_time: options.InterTokenTime = 0,
    time_to_first_token: options.TimeToFirstToken = 0,
    timing: options.TimingSource = "fixed",
    speed: options.Speed = 1,
    jitter: options.Jitter = 0,
    seed: options.Seed = 0,
    on_miss: Annotated[MissPolicy, option("--on-miss", "What a call with no recorded turn gets.")] = "error",
    on_divergence: Annotated[
        DivergencePolicy, option("--on-divergence", "What a call gets whose history differs from the recording.")
    ] = "continue",
    validate_observations: options.ValidateObservations = False,
    upstream: Annotated[str | None, option("--upstream", f"Where `forward` goes. {_UPSTREAM}", metavar="URL")] = None,
    upstream_api_key: UpstreamApiKey = None,
    output: Annotated[Path | None, option("--output", "With `forward`: record the runs.", "-o", metavar="FILE")] = None,
    fault: options.Faults = None,
    stall_time: Annotated[float, number("--stall-time", "MS", "The length of a stall.")] = _DEFAULT.stall_seconds
    * 1000,
    journal: Annotated[Path | None, option("--journal", "Write a line for each call here.", metavar="DIR")] = None,
    max_body_bytes: MaxBodyBytes = _DEFAULT.max_body_bytes,
    cache_bytes: Annotated[
        int, option("--cache-bytes", "Memory for turns and rendered replies, for each worker.", metavar="N", min=0)
    ] = _DEFAULT.cache_bytes,
    send_timeout: SendTimeout = _DEFAULT.send_timeout,
    shutdown_grace: ShutdownGrace = _DEFAULT.shutdown_grace,
    log_format: LogFormat = "text",
) -> None:
    """Serve recorded turns; with no PATH, the bundled demo.

    Every option is also an environment variable: --on-miss is REPLAY_ON_MISS, and PATH is REPLAY_PATHS.
    """
    settings = Settings(
        paths=tuple(paths or [options.demo_path()]),
        selection=Selection(task or (), exclude_task or (), task_pattern),
        include_errored=include_errored,
        cache_bytes=cache_bytes,
        host=host,
        port=port,
        workers=workers,
        api_key=api_key,
        max_body_bytes=max_body_bytes,
        send_timeout=send_timeout,
        shutdown_grace=shutdown_grace,
        tokenizer=tokenizer,
        trust_remote_code=trust_remote_code,
        pace=Pace(time_to_first_token / 1000, inter_token_time / 1000, timing == "recorded", speed, jitter, seed),
        on_miss=on_miss,
        on_divergence=on_divergence,
        validate_observations=validate_observations,
        faults=options.parse_faults(fault or []),
        stall_seconds=stall_time / 1000,
        upstream=upstream,
        upstream_api_key=upstream_api_key,
        output=output,
        journal=journal,
    )
    if settings.forwards and not upstream:
        raise UserError("`forward` needs --upstream")
    if (upstream or output) and not settings.forwards:
        raise UserError("--upstream and --output need --on-miss forward or --on-divergence forward")
    if output and workers > 1:
        raise UserError("--output needs --workers 1: one process sorts the calls into trajectories")
    _run(settings, log_format)


def record(
    upstream: Annotated[str, option("--upstream", _UPSTREAM, metavar="URL")],
    output: Annotated[Path, option("--output", "The recording. An existing one is continued.", "-o", metavar="FILE")],
    host: Host = _DEFAULT.host,
    port: Port = _DEFAULT.port,
    api_key: ApiKey = None,
    upstream_api_key: UpstreamApiKey = None,
    task_pattern: options.TaskPattern = DEFAULT_TASK_PATTERN,
    max_body_bytes: MaxBodyBytes = _DEFAULT.max_body_bytes,
    send_timeout: SendTimeout = _DEFAULT.send_timeout,
    shutdown_grace: ShutdownGrace = _DEFAULT.shutdown_grace,
    log_format: LogFormat = "text",
) -> None:
    """Relay agents' calls to a real model, and record them.

    Every option is also an environment variable: --upstream is REPLAY_UPSTREAM.
    """
    settings = Settings(
        selection=Selection(pattern=task_pattern),
        host=host,
        port=port,
        api_key=api_key,
        max_body_bytes=max_body_bytes,
        send_timeout=send_timeout,
        shutdown_grace=shutdown_grace,
        upstream=upstream,
        upstream_api_key=upstream_api_key,
        output=output,
    )
    _run(settings, log_format)


def _run(settings: Settings, log_format: logs.LogFormat) -> None:
    gc.disable()  # until all is loaded: collecting would find nothing, and slow the start
    from replay_service.server.run import run  # the web stack is slow to import, and other commands do without

    logs.configure(log_format)
    run(settings, _announce_as_json if log_format == "json" else _announce)


def _announce_as_json(service: "Service", url: str) -> None:
    trajectories = int(service.metrics.total("trajectories"))
    print(json.dumps({"level": "info", "message": "ready", "url": url, "trajectories": trajectories}), flush=True)


def _announce(service: "Service", url: str) -> None:
    exports = f"  export OPENAI_BASE_URL={url}/v1\n  export ANTHROPIC_BASE_URL={url}"
    if service.library is None:
        print(
            f"Recording to {printable(str(service.settings.output))}. Point your agent here:\n\n{exports}\n", flush=True
        )
        return
    first = service.library.entries[0]
    body = json.dumps({"model": "replay", "stream": True, "messages": [{"role": "user", "content": "Hello"}]})
    headers = [f"X-Replay-Instance: {quote(first.name, safe=':', errors='replace')}", "Content-Type: application/json"]
    flags = " ".join(f"-H {shlex.quote(header)}" for header in headers)
    key = ' -H "Authorization: Bearer $REPLAY_API_KEY"' if service.settings.api_key else ""
    print(
        f"Serving {counted(len(service.library.entries), 'trajectory', 'trajectories')}. Point your agent here:\n\n"
        f"{exports}\n\nOr try it:\n\n  curl -N {url}/v1/chat/completions {flags}{key} -d {shlex.quote(body)}\n",
        flush=True,
    )
