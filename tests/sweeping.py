"""Runs the command line in a folder of its own, as a user would."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

from support import store, wait_until

from replay_service.cli import app

AGENT = [sys.executable, "-I", "-S", str(Path(__file__).with_name("toy_agent.py"))]
COUNTS = ("concurrency", "passed", "total", "errored", "missing", "misses", "divergences", "stopped_short", "calls")


def cli(*arguments):
    """In this process, which is faster. Gives the exit status and the output; a UserError is raised."""
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), write_through=True)) as output:
        status = app(list(map(str, arguments)), standalone_mode=False)
    return status or 0, output.buffer.getvalue().decode()


def counts(report):
    return [tuple(level[name] for name in COUNTS) for level in report["levels"]]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


class Workplace:
    def __init__(self, path, *trajectories, plan=None):
        self.path, self.out = path, path / "out"
        path.mkdir(exist_ok=True)
        self.recordings = store(path / "recordings.jsonl", *trajectories)
        self.plan(plan or {})

    def plan(self, quirks):
        (self.path / "plan.json").write_text(json.dumps(quirks))

    def run(self, *arguments):
        with contextlib.chdir(self.path):
            return cli(*arguments)

    def sweep(self, *options, command=AGENT):
        return self.run("sweep", "recordings.jsonl", "-o", "out", *options, "--", *command)

    def resume(self):
        return cli("sweep", "--resume", self.out)  # from another directory

    @contextlib.contextmanager
    def sweeping(self, *options, command=AGENT, **streams):
        arguments = [sys.executable, "-m", "replay_service", "sweep", "recordings.jsonl", "-o", "out", *options]
        with (self.path / "output.txt").open("w") as output:
            process = subprocess.Popen(
                [*arguments, "--", *command],
                cwd=self.path,
                env=os.environ | {"TERM": "xterm"},
                start_new_session=True,
                **({"stdout": output, "stderr": output} | streams),
            )
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def noted(self, name):
        path = self.path / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def hanging(self):
        return wait_until(lambda: self.noted("hanging"))[0]

    def report(self):
        return json.loads(cli("report", self.out, "--json")[1])
