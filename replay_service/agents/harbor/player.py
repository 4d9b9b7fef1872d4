"""The player as a Harbor agent. A sweep copies this file, and Harbor's Python imports the copy."""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from harbor.agents.base import BaseAgent  # type: ignore[import-not-found]


def _ours(name: str) -> Any:
    """A module of the sweep's own installation, whose other packages stay out of Harbor's way."""
    if "replay_service" not in sys.modules:
        spec = importlib.util.spec_from_file_location("replay_service", _plan()["package"])
        assert spec is not None
        sys.modules["replay_service"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"replay_service.{name}")


def _plan() -> Any:
    return json.loads(Path(__file__).with_name("player.json").read_bytes())


class HarborPlayer(BaseAgent):  # type: ignore[misc]
    @staticmethod
    def name() -> str:
        return "replay-service-player"

    def version(self) -> str:
        return "1"

    async def setup(self, environment: Any) -> None:
        """It installs nothing."""

    async def run(self, instruction: str, environment: Any, context: Any) -> None:
        """Background commands stay for the verifier, and end with the environment."""

        async def sandbox(script: str) -> str:
            return (await environment.exec(script)).stdout or ""

        await (shell := _ours("play.shell").Shell(sandbox)).open()
        url, key = self.extra_env["OPENAI_BASE_URL"], os.environ.get("REPLAY_API_KEY", "")
        try:
            await _ours("play.player").PlayingAgent(shell, url, key).play()
        finally:
            await shell.leave()
