"""A Harbor job plugin that gives each trial a base URL of its own, and no other way to a model.

A sweep copies this file, and Harbor's Python imports the copy. So it imports nothing of ours.
"""

import inspect
import json
import os
import re
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit


class PinTrials:
    def __init__(self, **_: Any) -> None:
        self._plan = json.loads(Path(__file__).with_name("trials.json").read_bytes())

    async def on_job_start(self, job: Any) -> None:
        """Harbor has planned every task with every agent. It has no public way to plan single trials."""
        if not all(hasattr(job, name) for name in ("_trial_configs", "_remaining_trial_configs")):
            raise SystemExit("replay-service cannot plan the trials of this Harbor release: use `sweep --job`")
        self._undo_env_files()
        planned: dict[str, list[Any]] = {}
        for config in job._trial_configs:
            planned.setdefault(config.task.name or config.task.path.name, []).append(config)
        trials = [self._pinned(trial, planned, job.config.agents) for trial in self._plan["trials"]]
        job._trial_configs, job._remaining_trial_configs = trials, list(trials)
        if any(trial.agent.name == "terminus-2" for trial in trials):
            _summarise_as_recorded({trial["name"]: trial["summaries_before"] for trial in self._plan["trials"]})

    async def on_job_end(self, job_result: Any) -> None:
        pass

    def _undo_env_files(self) -> None:
        """Harbor has loaded `.env.local` and `--env-file` over what the sweep gave it. They may hold real keys."""
        ours = json.loads(os.environ.pop("REPLAY_MODEL_VARIABLES"))
        for name, value in list(os.environ.items()):
            if name not in self._plan["passed"] and re.match(self._plan["model_access"], f"{name}={value}", re.I):
                del os.environ[name]
        os.environ.update({name: value for name, value in ours.items() if name not in os.environ})

    def _pinned(self, trial: dict[str, Any], planned: dict[str, list[Any]], agents: list[Any]) -> Any:
        if not (configs := planned.get(trial["task"])):
            raise SystemExit(f"the recorded task {trial['task']} is not among the tasks that Harbor was given")
        config = next((config for config in configs if str(config.task.path) == trial["path"]), configs[0])
        agent = agents[trial["agent"] if trial["agent"] < len(agents) else 0].model_copy(deep=True)
        if agent.n_concurrent and not agent.concurrency_group:  # agents that differ would each get the whole limit
            agent.concurrency_group = f"agent-{trial['agent']}"
        user = config.user_agent and config.user_agent.model_copy(deep=True)
        for caller in filter(None, [agent, user]):
            if caller.name != "terminus-2":  # it calls from Harbor's own process
                caller.env = {**caller.env, **_proxy_exemption(config, urlsplit(trial["base_url"]).hostname)}
        return config.model_copy(
            update={
                "trial_name": trial["name"],
                "agent": self._pointed_here(agent, trial, user and user.bridge.kind),
                "user_agent": user and self._pointed_here(user, trial, None),
            }
        )

    def _pointed_here(self, agent: Any, trial: dict[str, Any], bridge: Any) -> Any:
        """Ends the job unless Harbor confirms that the agent, as it is configured, will use our URL and key."""
        from harbor.agents.agent_auth_resolution import resolve_agent_model_connection  # type: ignore[import-not-found]

        agent.env = {**agent.env, **trial["variables"]}
        if agent.extra_allowed_hosts:  # such a list replaces the model's host, which Harbor would add
            agent.extra_allowed_hosts = [*agent.extra_allowed_hosts, urlsplit(trial["base_url"]).hostname]
        if _is_users_own(agent):  # only its author knows, so it has the variables, and its calls will tell
            return agent
        agent.base_url, agent.model_api_key_name = trial["base_url"], self._plan["key_variable"]
        causes = []
        for api in agent.model_api_format, _usual_api(agent):  # some agents take a URL only with its API
            agent.model_api_format = api
            try:
                connection = resolve_agent_model_connection(agent, bridge=bridge)
            except ValueError as error:
                causes.append(str(error))
                continue
            if connection.can_configure_base_url and connection.api_key == os.environ[agent.model_api_key_name]:
                return agent
            causes.append("It would use a login or an address of its own.")
        raise SystemExit(
            f"replay-service cannot point the agent {agent.name or agent.import_path} at the replay, so it would call "
            f"a real model. {causes[0]}"
        )


def _proxy_exemption(config: Any, host: str) -> dict[str, str]:
    """A proxy in the sandbox cannot reach the replay. The hosts that the job or the task exempts stay exempt."""
    task = {}
    with suppress(OSError, ValueError):  # a registry's task may not be here yet
        task = tomllib.loads((config.task.get_local_path() / "task.toml").read_text())
    variables = {**task.get("environment", {}).get("env", {}), **config.environment.env}
    exempt = os.path.expandvars(variables.get("no_proxy") or variables.get("NO_PROXY") or "localhost,127.0.0.1")
    return dict.fromkeys(["no_proxy", "NO_PROXY"], exempt if exempt == "*" else f"{exempt},{host}")


def _summarise_as_recorded(turns_by_trial: dict[str, list[int] | None]) -> None:
    """terminus-2 decides by its own count of tokens, which rebuilt replies and a new host name change.

    A turn earlier or later, it would ask for a summary that was never recorded.
    """
    from harbor.agents.terminus_2 import Terminus2  # type: ignore[import-not-found]

    check = getattr(Terminus2, "_check_proactive_summarization", None)

    async def check_as_recorded(agent: Any, *arguments: Any) -> Any:
        turns, options = turns_by_trial.get(agent.logs_dir.parent.name), agent.options
        if turns is not None and not (options.trajectory_config or {}).get("linear_history"):
            threshold = sys.maxsize if agent._n_episodes - 1 in turns else -sys.maxsize
            agent.options = options.model_copy(update={"proactive_summarization_threshold": threshold})
        return check and await check(agent, *arguments)

    if check:
        Terminus2._check_proactive_summarization = check_as_recorded


def _is_users_own(agent: Any) -> bool:
    """Whether it takes no base URL from Harbor, and is neither one of Harbor's agents nor derived from one."""
    from harbor.agents.factory import AgentFactory  # type: ignore[import-not-found]

    kind = AgentFactory.get_agent_class_from_config(agent)
    is_harbors = any(base.__module__.startswith("harbor.") and not inspect.isabstract(base) for base in kind.__mro__)
    return not is_harbors and not kind.capabilities.base_url


def _usual_api(agent: Any) -> Any:
    from harbor.models.model_api_format import ModelApiFormat  # type: ignore[import-not-found]

    is_anthropic = (agent.model_name or "").startswith(("anthropic/", "claude"))
    return agent.model_api_format or ModelApiFormat("anthropic_messages" if is_anthropic else "openai_chat_completions")
