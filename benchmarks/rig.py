"""Starts each server on core 0 and the load on core 1, and installs the peers into .tools/."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from workload import PLAYED_TASKS

HERE = Path(__file__).parent
TOOLS = HERE.parent / ".tools"
OURS = "replay-service"
SERVICE = [sys.executable, "-m", "replay_service"]
GAP_MS = 20
PACED = ["--tokenizer", "openai-community/gpt2", "--inter-token-time", str(GAP_MS)]
_READY_SECONDS = 300


@dataclass
class Server:
    port: int
    pid: int
    ready_seconds: float

    def memory_mb(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return round(int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6, 1)

    def open_files(self) -> int:
        return len(list(Path(f"/proc/{self.pid}/fd").iterdir()))

    def cpu_seconds(self) -> tuple[float, float]:
        """In its own code, and in the kernel."""
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return int(user) / os.sysconf("SC_CLK_TCK"), int(system) / os.sysconf("SC_CLK_TCK")


@contextmanager
def started(command: Sequence[object], core: int = 0) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    begun = time.monotonic()
    process = subprocess.Popen(map(str, ["taskset", "-c", core, *command, "--port", port]), stdout=subprocess.DEVNULL)
    try:
        while not _accepts(port):
            if process.poll() is not None or time.monotonic() > begun + _READY_SECONDS:
                raise SystemExit(f"did not start: {command}")
            time.sleep(0.01)
        yield Server(port, process.pid, round(time.monotonic() - begun, 2))
    finally:
        process.kill()
        process.wait()


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Rig:
    def __init__(self, scratch: Path, workload: Path, generator: Path) -> None:
        self.scratch = scratch
        self._workload = workload
        self._generator = scratch / "generator"
        subprocess.run(["cc", "-O2", "-o", self._generator, generator], check=True)

    def workload(self, tasks: int = 500) -> Path:
        folder = self.scratch / str(tasks)
        if not folder.exists():
            subprocess.run([sys.executable, "-B", self._workload, folder, str(tasks)], check=True)
            _write_checksums(folder)
        return folder

    def command(self, name: str, store: Path, paced: bool) -> list[object]:
        if name == OURS:
            return [*SERVICE, "serve", store, *(PACED if paced else [])]
        if name == "benchmaker":
            return [_benchmaker(), "-m", "benchmaker.swebench.replay_server", store, *(PACED if paced else [])]
        pace = ["--chunk-size", 5, "--latency", GAP_MS] if paced else []
        return [_aimock(), "--log-level", "silent", "--fixtures", _aimock_fixtures(store), *pace]

    def start_load(
        self, server: Server, connections: int, seconds: float, *more: object, paced: bool = True
    ) -> subprocess.Popen:
        requests = self.workload() / ("stream.jsonl" if paced else "plain.jsonl")
        arguments = [self._generator, server.port, requests, connections, seconds, GAP_MS if paced else 0, *more]
        return subprocess.Popen(map(str, ["taskset", "-c", 1, *arguments]), stdout=subprocess.PIPE)

    def load(self, server: Server, connections: int, seconds: float, paced: bool = True) -> dict:
        return result_of(self.start_load(server, connections, seconds, paced=paced))


def result_of(load: subprocess.Popen) -> dict:
    return json.loads(load.communicate()[0])


def _played_rows(store: Path) -> list[dict]:
    with store.open() as lines:
        return [json.loads(line) for line in islice(lines, PLAYED_TASKS)]


def _write_checksums(folder: Path) -> None:
    turns = {row["key"]: row["turns"] for row in _played_rows(folder / "store.jsonl")}
    sums = []
    for line in (folder / "plain.jsonl").read_text().splitlines():
        messages = json.loads(line)["messages"]
        checksum = 0
        for byte in turns[messages[1]["content"].split()[2]][len(messages) // 2 - 1]["content"].encode():
            checksum = (checksum * 31 + byte) % 2**32
        sums.append(f"{checksum}\n")
    for name in ("plain", "stream"):
        (folder / f"{name}.jsonl.sums").write_text("".join(sums))


def _aimock_fixtures(store: Path) -> Path:
    """Only the played tasks, which favours aimock: it searches its fixtures in order."""
    fixtures = [
        {
            "match": {"userMessage": f"# Task: {row['key']}\n", "turnIndex": number},
            "response": {
                "content": turn["content"],
                "toolCalls": [{**call, "arguments": json.dumps(call["arguments"])} for call in turn["tool_calls"]],
            },
        }
        for row in _played_rows(store)
        for number, turn in enumerate(row["turns"])
    ]
    path = store.with_name("aimock.json")
    path.write_text(json.dumps({"fixtures": fixtures}))
    return path


@cache
def _benchmaker() -> Path:
    python = TOOLS / "benchmaker/bin/python"
    if not python.exists():  # it needs Python 3.12
        if shutil.which("micromamba"):
            create = ["micromamba", "create", "-qy", "-c", "conda-forge", "python=3.12", "pip", "-p"]
        else:
            create = ["python3.12", "-m", "venv"]
        subprocess.run([*create, TOOLS / "benchmaker"], check=True)
    subprocess.run([python, "-m", "pip", "install", "-qq", "benchmaker[tokenizer]==0.1.4"], check=True)
    return python


@cache
def _aimock() -> Path:
    install = ["npm", "install", "--silent", "--no-audit", "--no-package-lock", "--prefix", TOOLS / "aimock"]
    subprocess.run([*install, "@copilotkit/aimock@1.44"], check=True)
    return TOOLS / "aimock/node_modules/.bin/llmock"
