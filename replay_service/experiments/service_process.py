"""Runs the service as a child process, on a free port unless told otherwise."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from replay_service.errors import UserError

_EXIT_SECONDS = 10


@dataclass(frozen=True)
class ServiceProcess:
    url: str
    process: subprocess.Popen[bytes]
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series that have these labels."""
        return metric_in(httpx.get(f"{self.url}/metrics", trust_env=False).text, name, **labels)


def metric_in(exposition: str, name: str, **labels: str) -> float:
    samples = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", exposition, re.MULTILINE)
    wanted = [f'{label}="{value}"' for label, value in labels.items()]
    values = [float(value) for series, value in samples if all(pair in series for pair in wanted)]
    if not values:
        raise LookupError(f"the service has no series {name} with {labels}")
    return sum(values)


@contextmanager
def running_service(
    arguments: Sequence[str | os.PathLike[str]], environment: Mapping[str, str] | None = None
) -> Iterator[ServiceProcess]:
    """`arguments` start with `serve` or `record`. The caller's own REPLAY_ variables do not reach the service."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("REPLAY_")}
    variables = {**inherited, "REPLAY_PORT": "0", "REPLAY_LOG_FORMAT": "json", **(environment or {})}
    with tempfile.NamedTemporaryFile(prefix="replay-service-", suffix=".log") as log:
        command = [sys.executable, "-m", "replay_service", *arguments]
        with subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as process:
            try:
                assert process.stdout is not None
                if not (ready := process.stdout.readline()):
                    process.wait()
                    raise UserError(Path(log.name).read_text(errors="replace").strip().removeprefix("error: "))
                yield ServiceProcess(json.loads(ready)["url"], process, Path(log.name))
            finally:
                process.terminate()
                try:
                    process.wait(_EXIT_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()
