"""Starts a server on one core, and reads what it uses."""

import compileall
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
OURS = "replay-service"
GAP_MS = 20
PACED = ["--tokenizer", "openai-community/gpt2", "--inter-token-time", str(GAP_MS)]
_READY_SECONDS = 600


def service(*arguments: object, source: Path = CHECKOUT) -> list[object]:
    """Our command, from the code in `source`, whatever is installed."""
    return ["env", f"PYTHONPATH={source}", sys.executable, "-P", "-m", "replay_service", *arguments]


def check_out(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", commit], check=True, stdout=subprocess.PIPE).stdout
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    compileall.compile_dir(folder / "replay_service", quiet=1)  # or its first start would pay for that
    return folder


@dataclass
class Server:
    """Its figures include any process that it has started."""

    port: int
    pid: int
    ready_seconds: float

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def memory_mb(self, field: str = "VmRSS") -> float:
        statuses = [(process / "status").read_text() for process in _family(self.pid)]
        return round(sum(int(status.split(f"{field}:")[1].split()[0]) for status in statuses) * 1024 / 1e6, 1)

    def open_files(self) -> int:
        return sum(len(list((process / "fd").iterdir())) for process in _family(self.pid))

    def cpu_seconds(self) -> tuple[float, float]:
        """In its own code, and in the kernel."""
        stats = [(process / "stat").read_text().rpartition(")")[2].split() for process in _family(self.pid)]
        user, kernel = (sum(int(stat[column]) for stat in stats) / os.sysconf("SC_CLK_TCK") for column in (11, 12))
        return user, kernel


def _family(pid: int | str) -> Iterator[Path]:
    yield Path(f"/proc/{pid}")
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from _family(child)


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
            if died or "Traceback" in said or " ERROR " in said:  # its usual lines would break up our tables
                print(said[-4000:], file=sys.stderr)


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
