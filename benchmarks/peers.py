"""The servers that we are measured beside, installed into .tools/ when first needed."""

import json
import shutil
import subprocess
from functools import cache
from pathlib import Path

from expected import played_rows
from servers import CHECKOUT, GAP_MS, PACED

TOOLS = CHECKOUT / ".tools"


def benchmaker(store: Path, paced: bool) -> list[object]:
    return [_benchmaker(), "-m", "benchmaker.swebench.replay_server", store, *(PACED if paced else [])]


def aimock(store: Path, paced: bool) -> list[object]:
    pace = ["--chunk-size", 5, "--latency", GAP_MS] if paced else []
    return [_aimock(), "--log-level", "silent", "--fixtures", _aimock_fixtures(store), *pace]


PEERS = {"benchmaker": benchmaker, "aimock": aimock}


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
        for row in played_rows(store)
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
