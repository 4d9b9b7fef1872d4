"""A Harbor job plugin that gives each trial a base URL of its own.

A sweep copies this file, and Harbor's Python imports the copy. So it imports nothing of ours.
"""

import json
import sys
from pathlib import Path
from typing import Any


class PinTrials:
    def __init__(self, **_: Any) -> None:
        self._plan = json.loads(Path(__file__).with_name("trials.json").read_bytes())

    async def on_job_start(self, job: Any) -> None:
        """Harbor has planned every task with every agent. It has no public way to plan single trials."""
        if not all(hasattr(job, name) for name in ("_trial_configs", "_remaining_trial_configs")):
            raise SystemExit("replay-service cannot plan the trials of this Harbor release: use `sweep --job`")
        planned: dict[str, list[Any]] = {}
        for config in job._trial_configs:
            planned.setdefault(config.task.name or config.task.path.name, []).append(config)
        trials = [self._pinned(trial, planned, job.config.agents) for trial in self._plan["trials"]]
        job._trial_configs, job._remaining_trial_configs = trials, list(trials)
        if any(trial.agent.name == "terminus-2" for trial in trials):
            _summarise_as_recorded({trial["name"]: trial["summaries_before"] for trial in self._plan["trials"]})

    async def on_job_end(self, job_result: Any) -> None:
        pass

    def _pinned(self, trial: dict[str, Any], planned: dict[str, list[Any]], agents: list[Any]) -> Any:
        if not (configs := planned.get(trial["task"])):
            raise SystemExit(f"the recorded task {trial['task']} is not among the tasks that Harbor was given")
        config = next((config for config in configs if str(config.task.path) == trial["path"]), configs[0])
        agent = agents[trial["agent"] if trial["agent"] < len(agents) else 0].model_copy(deep=True)
        if agent.n_concurrent and not agent.concurrency_group:  # agents that differ would each get the whole limit
            agent.concurrency_group = f"agent-{trial['agent']}"
        agent.env = {**agent.env, **trial["variables"]}
        if _takes_base_url(agent):
            agent.base_url, agent.model_api_key_name = trial["base_url"], self._plan["key_variable"]
        return config.model_copy(update={"trial_name": trial["name"], "agent": agent})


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


def _takes_base_url(agent: Any) -> bool:
    from harbor.agents.factory import AgentFactory  # type: ignore[import-not-found]

    capabilities = getattr(AgentFactory.get_agent_class_from_config(agent), "capabilities", None)
    return bool(getattr(capabilities, "base_url", False))
