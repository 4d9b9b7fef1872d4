"""A Harbor environment that runs nothing and rewards everything. It notes what it is asked in `asked.jsonl`."""

import json
import os
from pathlib import Path

from harbor.agents.base import BaseAgent
from harbor.environments.base import BaseEnvironment, ExecResult


class Listening(BaseEnvironment):
    @staticmethod
    def type():
        return "listening"

    def _validate_definition(self):
        """There is no image."""

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        with Path("asked.jsonl").open("a") as file:
            file.write(json.dumps({"command": command, "env": self._merge_env(env) or {}}) + "\n")
        # Harbor looks up the programs of a simulated user's bridge.
        programs = ["none", "/node", "/bridge", *["/agent"] * ("command -v claude-code-acp" in command)]
        return ExecResult(stdout=":".join(programs) if "command -v" in command else "", stderr="", return_code=0)

    async def download_dir(self, source_dir, target_dir):
        Path(target_dir).mkdir(parents=True, exist_ok=True)
        Path(target_dir, "reward.txt").write_text("1")

    async def _nothing(self, *arguments, **options):
        pass

    start = stop = upload_file = upload_dir = download_file = _nothing


class OwnAgent(BaseAgent):
    """It takes no base URL, and hands all of Harbor's variables to its sandbox."""

    @staticmethod
    def name():
        return "own"

    def version(self):
        return "1"

    async def setup(self, environment):
        pass

    async def run(self, instruction, environment, context):
        await environment.exec("own", env=dict(os.environ))
