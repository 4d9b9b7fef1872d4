"""`serve` and `record`."""

import gc
import json
import shlex
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from replay_service.cli.options import with_options
from replay_service.cli.printing import counted, hide, printable
from replay_service.dialects import DIALECTS
from replay_service.secrets import Secrets
from replay_service.server import logs
from replay_service.settings import Settings, demo_path

if TYPE_CHECKING:
    from replay_service.server.service import Service


@with_options("serve")
def serve(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="PATH", envvar="REPLAY_PATHS", show_envvar=False, help="Files or folders of logs."),
    ] = None,
    **options: object,
) -> None:
    """Answer an agent's model calls with the turns recorded in PATH. With no PATH, serve the bundled demo.

    Point the agent at the base URL that this prints. A browser shows the recordings and the latest misses there.

    Every option is also an environment variable: --on-miss is REPLAY_ON_MISS, and PATH is REPLAY_PATHS.
    """
    _run(Settings.of(tuple(paths or [demo_path()]), **options))


@with_options("record", required=("upstream", "output"))
def record(**options: object) -> None:
    """Relay agents' calls to a real model, and record them.

    Point the agent at the base URL that this prints, and let it keep its real key. Later, `serve FILE` replays the run.

    Every option is also an environment variable: --upstream is REPLAY_UPSTREAM.
    """
    _run(Settings.of(**options))


def _run(settings: Settings) -> None:
    gc.disable()  # until all is loaded: collecting would find nothing, and slow the start
    from replay_service.server.run import run  # the web stack is slow to import, and other commands do without

    hide(secrets := Secrets.of(settings))
    logs.configure(settings.log_format, secrets)
    run(settings, _announce_as_json if settings.log_format == "json" else _announce)


def _announce_as_json(service: "Service", url: str) -> None:
    trajectories = int(service.metrics.total("trajectories"))
    print(json.dumps({"level": "info", "message": "ready", "url": url, "trajectories": trajectories}), flush=True)


def _announce(service: "Service", url: str) -> None:
    by_base: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for dialect in DIALECTS:
        by_base[url + dialect.vendor.base_path][dialect.vendor.url_variables[0]] = None
    exports = "\n".join("  export " + " ".join(f"{name}={base}" for name in names) for base, names in by_base.items())
    if service.catalog is None:
        print(
            f"Recording to {printable(str(service.settings.output))}. Point your agent here:\n\n{exports}\n", flush=True
        )
        return
    recordings = service.catalog.recordings()
    if not recordings:
        print(f"Waiting for logs. Point your agent here:\n\n{exports}\n\nSee the tasks at {url}/\n", flush=True)
        return
    first = next((recording for recording in recordings if recording.turns), recordings[0])
    body = json.dumps({"model": "replay", "stream": True, "messages": [{"role": "user", "content": "Hello"}]})
    headers = [f"X-Replay-Instance: {quote(first.name, safe=':', errors='replace')}", "Content-Type: application/json"]
    flags = " ".join(f"-H {shlex.quote(header)}" for header in headers)
    key = ' -H "Authorization: Bearer $REPLAY_API_KEY"' if service.settings.api_key else ""
    print(
        f"Serving {counted(len(recordings), 'trajectory', 'trajectories')}. Point your agent here:\n\n"
        f"{exports}\n\nSee the tasks and any misses at {url}/ or try it:\n\n"
        f"  curl -N {url}/v1/chat/completions {flags}{key} -d {shlex.quote(body)}\n",
        flush=True,
    )
