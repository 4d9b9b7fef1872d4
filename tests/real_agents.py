"""Starts the real agents that `.ci/install-agents` installs, each with a scratch home and a dummy key."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOOLS = (ROOT / ".tools").resolve()  # it may be a link, and a sandbox mounts the real folder
SEARCH_PATH = os.pathsep.join(
    [str(TOOLS / "node/bin"), str(TOOLS / "npm/node_modules/.bin"), os.environ["PATH"], str(TOOLS / "mini/bin")]
)
DEMO_REPO = ROOT / "trajectories/demo-repo"
ONE_DATE, ANOTHER_DATE = "Etc/GMT+12", "Etc/GMT-14"  # time zones 26 hours apart


@dataclass
class Launch:
    command: list[str]
    environment: dict[str, str]
    log: Path  # the agent's own log, a file or a folder


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def pi(url, task, home):
    provider = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": "dummy", "models": [{"id": "replay"}]}
    _write(home / ".pi/agent/models.json", json.dumps({"providers": {"replay": provider}}))
    command = ["pi", "--mode", "json", "--provider", "replay", "--model", "replay", task]
    return Launch(command, {"PI_OFFLINE": "1"}, home / "stdout.jsonl")


def mini(url, task, home):
    environment = {
        "OPENAI_API_BASE": f"{url}/v1",
        "OPENAI_API_KEY": "dummy",
        "MSWEA_CONFIGURED": "true",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    log = home / "traj.json"
    command = [
        str(TOOLS / "mini/bin/mini"),
        "-m",
        "openai/replay",
        "-y",
        "--exit-immediately",
        "-o",
        str(log),
        "-t",
        task,
    ]
    return Launch(command, environment, log)


def codex(url, task, home):
    _write(
        home / ".codex/config.toml",
        'model = "replay"\nmodel_provider = "replay"\ncheck_for_update_on_startup = false\n'
        "[analytics]\nenabled = false\n"
        f'[model_providers.replay]\nname = "replay"\nbase_url = "{url}/v1"\nenv_key = "OPENAI_API_KEY"\n'
        'wire_api = "responses"\n',
    )
    command = ["codex", "exec", "--json", "--skip-git-repo-check", "-s", "danger-full-access", task]
    return Launch(command, {"OPENAI_API_KEY": "dummy"}, home / ".codex/sessions")


def codex_on_openai(url, task, home):
    """On its built-in provider and default model, where it has sub-agents and compacts remotely."""
    launch = codex(url, task, home)
    _write(
        home / ".codex/config.toml",
        f'openai_base_url = "{url}/v1"\nmodel_auto_compact_token_limit = 50000\ncheck_for_update_on_startup = false\n'
        "[analytics]\nenabled = false\n",
    )
    launch.environment["CODEX_API_KEY"] = "dummy"
    return launch


def claude(url, task, home):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    command = ["claude", "-p", task, "--permission-mode", "acceptEdits", "--allowedTools", "Bash,Read,Edit"]
    return Launch(command, environment, home / ".claude/projects")


def claude_streaming(url, task, home):
    launch = claude(url, task, home)
    command = [*launch.command, "--output-format", "stream-json", "--verbose", "--include-partial-messages"]
    return Launch(command, launch.environment, home / "stdout.jsonl")


def opencode(url, task, home):
    options = {"baseURL": f"{url}/v1", "apiKey": "dummy"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"replay": {}}}
    _write(home / "opencode.json", json.dumps({"model": "replay/replay", "provider": {"replay": provider}}))
    environment = {
        "OPENCODE_CONFIG": str(home / "opencode.json"),
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
    }
    return Launch(["opencode", "run", "--pure", task], environment, home / "stdout.jsonl")


def _framework(name, url, task, home):
    environment = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "dummy", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    command = [str(TOOLS / "frameworks/bin/python"), "-I", str(ROOT / "tests/framework_apps.py"), name, task]
    return Launch(command, environment, home / "stdout.jsonl")


def smolagents(url, task, home):
    return _framework("smolagents", url, task, home)


def agents_sdk(url, task, home):
    return _framework("agents_sdk", url, task, home)


def run_agent(agent, url, task, repo, home, timeout=150, zone="UTC"):
    """Run `agent` in `repo` against the service at `url` (no /v1), and return the path of its log."""
    home.mkdir(parents=True, exist_ok=True)
    launch = agent(url, task, home)
    environment = {"PATH": SEARCH_PATH, "HOME": str(home), "LANG": "C.UTF-8", "TZ": zone, **launch.environment}
    with (home / "stdout.jsonl").open("wb") as stdout, (home / "stderr.txt").open("wb") as stderr:
        subprocess.run(
            launch.command,
            cwd=repo,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            timeout=timeout,
        )
    return launch.log


def broken_repo(path):
    """A fresh copy of the demo's repository, with its bug."""
    shutil.rmtree(path, ignore_errors=True)
    return shutil.copytree(DEMO_REPO, path)


def is_fixed(repo):
    return subprocess.run(["python3", "-B", "check.py"], cwd=repo, capture_output=True).returncode == 0
