"""Starts our server or the peer on one core, and reads what it uses."""

import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).resolve().parent.parent
GAP_MS = 20
PACED = ["--tokenizer", "openai-community/gpt2", "--inter-token-time", GAP_MS]
_READY_SECONDS = 600


def service(*arguments: object) -> list[object]:
    """Our command, from this checkout, whatever is installed."""
    return ["env", f"PYTHONPATH={CHECKOUT}", sys.executable, "-P", "-m", "replay_service", *arguments]


def benchmaker(*arguments: object) -> list[object]:
    return [_python_with_benchmaker(), "-m", "benchmaker.swebench.replay_server", *arguments]


@cache
def _python_with_benchmaker() -> Path:
    home = CHECKOUT / ".tools/benchmaker"
    if not home.exists():  # it needs Python 3.12
        if shutil.which("micromamba"):
            create = ["micromamba", "create", "-qy", "-c", "conda-forge", "python=3.12", "pip", "-p"]
        else:
            create = ["python3.12", "-m", "venv"]
        subprocess.run([*create, home], check=True)
    subprocess.run([home / "bin/python", "-m", "pip", "install", "-qq", "benchmaker[tokenizer]==0.1.4"], check=True)
    return home / "bin/python"


@dataclass
class Server:
    port: int
    pid: int
    ready_seconds: float

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def memory_mb(self) -> float:
        """With any process that it has started."""
        process = psutil.Process(self.pid)
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True))) / 1e6


@contextmanager
def started(command: Sequence[object], core: int = 0) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    begun, words = time.monotonic(), [str(word) for word in ("taskset", "-c", core, *command, "--port", port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            while not _accepts(port):
                if process.poll() is not None or time.monotonic() > begun + _READY_SECONDS:
                    raise SystemExit(f"did not start: {command}")
                time.sleep(0.01)
            yield Server(port, process.pid, round(time.monotonic() - begun, 2))
        finally:
            died = process.poll() is not None
            process.kill()
            log.seek(0)
            said = log.read()
            # Our usual lines would break up the tables. The peer logs an error for each stream that the end cuts.
            if died or ("replay_service" in words and ("Traceback" in said or " ERROR " in said)):
                print(said[-4000:], file=sys.stderr)


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
