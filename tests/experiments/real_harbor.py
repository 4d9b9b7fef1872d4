"""Runs the Harbor that `.ci/install-harbor` installs, with a scratch home and a dummy key."""

import json
import os
import subprocess
import sys
from pathlib import Path

from real_agents import ROOT, TOOLS
from scripted_tasks import scripted_model, write_harbor_tasks

# With this much context only a long output or a long reply makes it summarise.
_MODEL = {"max_input_tokens": 10_000, "max_output_tokens": 500, "input_cost_per_token": 0, "output_cost_per_token": 0}
TERMINUS = ["-a", "terminus-2", "--ak", "record_terminal_session=false", "--ak", f"model_info={json.dumps(_MODEL)}"]
RECORDED_KEY = "sk-of-the-recorded-job"


class HarborPlace:
    def __init__(self, path, tool="harbor"):
        assert (TOOLS / tool).exists(), f"{tool} is not installed: run .ci/harbor"
        self.path, self.job = path, path / "jobs/recorded"
        self.environment = {
            "PATH": f"{TOOLS / tool / 'bin'}{os.pathsep}{os.defpath}",
            "HOME": str(path / "home"),
            "PYTHONPATH": f"{Path(__file__).with_name('harness_plugins')}{os.pathsep}{Path(__file__).parent}",
            "HARBOR_TELEMETRY": "0",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }

    def record(self, *arguments, stalls_from=None):
        write_harbor_tasks(self.path / "tasks")
        with scripted_model(stalls_from) as url:
            command = ["harbor", "run", "-q", "-y", "-p", "tasks", "-e", "sandbox:Sandbox", "-m", "openai/replay"]
            command += ["--base-url", url, "--ae", f"OPENAI_API_KEY={RECORDED_KEY}", "--job-name", "recorded"]
            done = self.run(*command, *arguments)
        assert done.returncode == 0, done.stdout

    def rewards(self):
        results = [json.loads(path.read_bytes()) for path in sorted(self.job.glob("*/result.json"))]
        return [(result["task_name"], result["verifier_result"]["rewards"]["reward"]) for result in results]

    def run(self, *command, **variables):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, cwd=self.path, env=self.environment | variables, timeout=600, **streams)
        print(done.stdout)
        return done

    def replay_service(self, *arguments):
        path = f"{self.environment['PYTHONPATH']}{os.pathsep}{ROOT}"
        return self.run(sys.executable, "-m", "replay_service", *map(str, arguments), PYTHONPATH=path)

    def sweep(self, name, *arguments):
        """Gives the finished process, and the report."""
        done = self.replay_service("sweep", self.job, "--harbor", "-o", name, "--fail-on=changed,miss", *arguments)
        return done, json.loads((self.path / name / "results.json").read_bytes())

    def compare(self, first, second):
        return json.loads(self.replay_service("compare", first, second, "--json").stdout)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
