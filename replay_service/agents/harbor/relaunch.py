"""Runs a recorded job's trials again, from the configuration that each one's `result.json` holds."""

import os
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from replay_service import jsontext
from replay_service.agents.common.harness import Launch, PinnedTrial, Relaunch
from replay_service.agents.common.providers import MODEL_ACCESS, leads_to_a_model
from replay_service.agents.common.values import dig
from replay_service.agents.harbor import jobs
from replay_service.errors import UserError

_PLUGIN_MODULE, _PLAYER_MODULE = "replay_service_harbor", "replay_service_harbor_player"
_OF_ANY_AGENT = ("override_timeout_sec", "max_timeout_sec", "extra_allowed_hosts", "env")  # so the player's too
# What a trial's configuration and a job's have in common, beside tasks and agents.
_SHARED = ("environment", "verifier", "user_agent", "artifacts", "override_error_policy", "extra_instructions")
_SHARED_PATTERN = re.compile(r"\w*timeout_multiplier|extra_instruction_paths")
_KEY = re.compile(r"(?:.*[_-])?(?:api_?key(?:_name)?|key|token|secret|password|credentials?|authorization)", re.I)
_ADDRESS = re.compile(r".*(?:url|api_base|endpoint|_host|headers|proxy)|.*_use_(?:bedrock|vertex\w*|foundry)", re.I)
_REFERENCE = re.compile(r"\$\{(\w+)\}")  # Harbor takes the value from its own environment
_OURS = ("-n", "--n-concurrent", "-k", "--n-attempts", "-o", "--jobs-dir", "--job-name", "--base-url")
_NAMING_TASKS = ("-p", "--path", "-d", "--dataset", "-t", "--task", "-c", "--config", "--repo")


class _RecordedTrial(NamedTuple):
    task: dict[str, Any]
    agent: dict[str, Any]
    shared: dict[str, Any]
    left_out: set[str]  # the names of keys and addresses


def check(relaunch: Relaunch, recorded_logs: Sequence[Path]) -> list[str]:
    flags = {argument.partition("=")[0] for argument in relaunch.arguments}
    if taken := flags.intersection(_OURS):
        raise UserError(f"the sweep sets Harbor's {min(taken)} itself: see --concurrency-sweep, --attempts and -o")
    trials = [_recorded_trial(log, relaunch) for log in dict.fromkeys(recorded_logs)]
    gone = [trial.task["path"] for trial in trials if _is_local(trial.task) and not Path(trial.task["path"]).is_dir()]
    if gone and flags.isdisjoint(_NAMING_TASKS):
        raise UserError(f"the recorded task {gone[0]} is not here: name the tasks' folder with `-- --path DIR`")
    warnings = []
    if left_out := sorted({name for trial in trials for name in trial.left_out}):
        warnings.append(f"the job's keys and model addresses are not used: {', '.join(left_out)}")
    if any(trial.shared != trials[0].shared for trial in trials):
        warnings.append("the recorded trials differ in environment, verifier or timeouts: all get those of the first")
    return warnings


def prepare(
    relaunch: Relaunch,
    trials: Sequence[PinnedTrial],
    concurrency: int,
    folder: Path,
    results: Path,
    environment: Mapping[str, str],
) -> Launch:
    by_log = {log: _recorded_trial(log, relaunch) for log in dict.fromkeys(trial.recorded_log for trial in trials)}
    recorded = list(by_log.values())
    tasks, agents = (_distinct([trial.task for trial in recorded]), _distinct([trial.agent for trial in recorded]))
    config = {
        **recorded[0].shared,
        "job_name": "replay",
        "jobs_dir": str(results),
        "n_concurrent_trials": concurrency,
        "skip_credential_checks": True,
        "tasks": tasks,
        "agents": [
            {**agent, "n_concurrent": min(agent["n_concurrent"], concurrency)} if agent.get("n_concurrent") else agent
            for agent in agents
        ],
    }
    plan = [
        {
            "name": trial.name,
            "task": (task := by_log[trial.recorded_log].task).get("name") or Path(task["path"]).name,
            "path": task.get("path"),
            "agent": agents.index(by_log[trial.recorded_log].agent),
            "base_url": trial.variables["OPENAI_BASE_URL"],
            "variables": dict(trial.variables),
            "summaries_before": trial.summaries_before,
        }
        for trial in trials
    ]
    plugin = folder / "plugin"
    plugin.mkdir()
    shutil.copyfile(Path(__file__).with_name("plugin.py"), plugin / f"{_PLUGIN_MODULE}.py")
    if relaunch.plays:
        shutil.copyfile(Path(__file__).with_name("player.py"), plugin / f"{_PLAYER_MODULE}.py")
        (plugin / "player.json").write_bytes(
            jsontext.dumps({"package": str(Path(__file__).parents[2] / "__init__.py")})
        )
    rules = {"key_variable": "REPLAY_API_KEY", "model_access": MODEL_ACCESS.pattern, "passed": list(relaunch.passed)}
    (plugin / "trials.json").write_bytes(jsontext.dumps({**rules, "trials": plan}))
    ours = {name: value for name, value in environment.items() if leads_to_a_model(name, value)}
    (folder / "config.json").write_bytes(jsontext.dumps(config))
    return Launch(
        arguments=[
            "run",
            "--config",
            str(folder / "config.json"),
            "--plugin",
            f"{_PLUGIN_MODULE}:PinTrials",
            "-q",
            "-y",
        ],
        variables={
            "PYTHONPATH": os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(plugin)])),
            "REPLAY_MODEL_VARIABLES": jsontext.dumps(ours).decode(),
        },
    )


def _distinct(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return list({jsontext.canonical(item): item for item in items}.values())


def _recorded_trial(log: Path, relaunch: Relaunch) -> _RecordedTrial:
    trial = jobs.harbor_trial(log)
    if trial and trial.logs.parent.parent.name == "steps":
        raise UserError(f"{log} is one step of a multi-step trial, which --harbor cannot run: use --job")
    result = jobs.result_in(trial.logs.parent) if trial else None
    config: Any = jobs.config_of(trial.logs.parent, result) if trial else None
    if not isinstance(dig(config, "agent"), dict) or not (dig(config, "task", "path") or dig(config, "task", "name")):
        raise UserError(f"--harbor needs a Harbor job's folder, but no trial's result.json describes {log}")
    task, left_out = dict(config["task"]), set[str]()
    if _is_local(task):
        recorded_at = Path(unquote(urlsplit(str(dig(result, "trial_uri"))).path))
        task["path"] = str(
            _located(Path(task["path"]), [*log.resolve().parents, *recorded_at.parents, relaunch.directory])
        )
    shared = {name: value for name, value in config.items() if name in _SHARED or _SHARED_PATTERN.fullmatch(name)}
    agent = config["agent"]
    if relaunch.plays:
        agent = {name: agent[name] for name in _OF_ANY_AGENT if name in agent}
        agent["import_path"] = f"{_PLAYER_MODULE}:HarborPlayer"
        shared.pop("user_agent", None)
    return _RecordedTrial(
        task=task,
        agent=_without_access(agent, "agent", relaunch.passed, left_out),
        shared={name: _without_access(value, name, relaunch.passed, left_out) for name, value in shared.items()},
        left_out=left_out,
    )


def _is_local(task: dict[str, Any]) -> bool:
    return bool(task.get("path")) and not task.get("git_url")


def _located(task: Path, bases: Sequence[Path]) -> Path:
    """A relative path is from where Harbor ran, which is mostly above the job's folder."""
    return next((base / task for base in bases if (base / task / "task.toml").is_file()), bases[-1] / task)


def _without_access(value: Any, section: str, passed: Collection[str], left_out: set[str]) -> Any:
    """A section of the configuration without keys and the model's address, but for the variables in `passed`."""
    if isinstance(value, list):
        return [_without_access(item, section, passed, left_out) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, item in value.items():
        reference = _REFERENCE.fullmatch(str(item))
        if reference and reference[1] in passed:
            kept[name] = item
        elif not _gives_access(name, item, section):
            kept[name] = _without_access(item, name if name == "mcp_servers" else section, passed, left_out)
        elif name in passed:
            kept[name] = f"${{{name}}}"
        else:
            left_out.add(name)
    return kept


def _gives_access(name: str, item: Any, section: str) -> bool:
    """Outside an agent's settings, other addresses stay. So does a `${NAME}`, unless the agent could use it."""
    if not item or not isinstance(item, str | dict):
        return False
    reference, of_agent = _REFERENCE.fullmatch(str(item)), section in ("agent", "user_agent")
    if reference and section in ("verifier", "mcp_servers"):  # a judge, or tools that the agent needs again
        return False
    variable = name if name.isupper() else "option"  # of an option, only the value can tell
    if leads_to_a_model(variable, str(item)) or (reference and leads_to_a_model(reference[1])):
        return True
    return bool(_KEY.fullmatch(name) and (of_agent or not reference)) or bool(_ADDRESS.fullmatch(name) and of_agent)
