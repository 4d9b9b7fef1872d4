"""Runs the service as a child process, on a free port unless told otherwise."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from replay_service.errors import UserError
from replay_service.process.environment import PRIVATE_OPTIONS
from replay_service.process.guarded import start_guarded
from replay_service.settings import OPTIONS, Settings, as_arguments, flag_of, options_of

_EXIT_SECONDS = 10
_GUARDIAN_GRACE_SECONDS = 5


@dataclass(frozen=True)
class ServiceProcess:
    url: str
    process: subprocess.Popen[bytes]
    log_file: IO[bytes]

    def log(self) -> str:
        return "" if self.log_file.closed else _text_of(self.log_file)

    def logged(self, field: str, message: str) -> Iterator[str]:
        """That field of each log line with this message."""
        for line in self.log().splitlines():
            with suppress(ValueError, LookupError, TypeError):  # a traceback, or a line that is still being written
                if (entry := json.loads(line))["message"] == message:
                    yield str(entry[field])

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series that have these labels."""
        return metric_in(httpx.get(f"{self.url}/metrics", trust_env=False).text, name, **labels)


def _text_of(log: IO[bytes]) -> str:
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")


def metric_in(exposition: str, name: str, **labels: str) -> float:
    samples = (sample for family in text_string_to_metric_families(exposition) for sample in family.samples)
    values = [sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]
    if not values:
        raise LookupError(f"the service has no series {name} with {labels}")
    return sum(values)


def serve_command(settings: Settings) -> tuple[list[str], dict[str, str]]:
    """The arguments and the variables for `running_service`. The process list shows no private option."""
    options = {declared.name: getattr(settings, declared.name) for declared in options_of("serve")}
    shown = {name: value for name, value in options.items() if name not in PRIVATE_OPTIONS} | {"log_format": "json"}
    variables = {
        OPTIONS[name].variable: value if isinstance(value, str) else " ".join(_as_word(name, item) for item in value)
        for name, value in options.items()
        if name in PRIVATE_OPTIONS and value
    }
    return ["serve", *as_arguments(shown), "--", *map(str, settings.paths)], variables


def _as_word(option: str, pattern: str) -> str:
    """The same regular expression with no white space, at which a variable's value is split."""
    if re.search(r"\(\?[a-z]*x[a-z-]*[:)]", pattern) and re.search(r"\s", pattern):
        raise UserError(f"{flag_of(option)} cannot have white space in a verbose pattern: leave out (?x)")
    return re.sub(r"\\?(\s)|\\.", lambda found: f"\\u{ord(found[1]):04x}" if found[1] else found[0], pattern)


@contextmanager
def running_service(
    arguments: Sequence[str | os.PathLike[str]],
    environment: Mapping[str, str] | None = None,
    *,
    guarded: bool = False,
    held: Sequence[int] = (),
) -> Iterator[ServiceProcess]:
    """`arguments` start with `serve` or `record`. The caller's own REPLAY_ variables do not reach the service.

    A `guarded` service ends even if the caller is killed. `process` is then its guardian, which keeps `held` open.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("REPLAY_")}
    variables = {**inherited, "REPLAY_PORT": "0", "REPLAY_LOG_FORMAT": "json", **(environment or {})}
    command = [sys.executable, "-m", "replay_service", *arguments]
    with tempfile.TemporaryFile("a+b") as log, ExitStack() as cleanup:  # with no name, it cannot be cleaned away
        settings: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log}
        if guarded:
            process, lifeline = start_guarded(command, _GUARDIAN_GRACE_SECONDS, held, env=variables, **settings)
            cleanup.enter_context(lifeline)
        else:
            process = subprocess.Popen(command, env=variables, **settings)
        with process:
            try:
                assert process.stdout is not None
                if not (ready := process.stdout.readline()):
                    process.wait()
                    cause = _text_of(log).strip().removeprefix("error: ")
                    raise UserError(cause or "the service ended before it was ready")
                yield ServiceProcess(json.loads(ready)["url"], process, log)
            finally:
                process.terminate()
                try:
                    process.wait(_EXIT_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()
