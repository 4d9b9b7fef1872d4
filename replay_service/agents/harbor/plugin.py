"""A Harbor job plugin that gives each trial a base URL of its own.

A sweep copies this file, and Harbor's Python imports the copy. So it imports nothing of ours.
"""

import json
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


def _takes_base_url(agent: Any) -> bool:
    from harbor.agents.factory import AgentFactory  # type: ignore[import-not-found]

    capabilities = getattr(AgentFactory.get_agent_class_from_config(agent), "capabilities", None)
    return bool(getattr(capabilities, "base_url", False))
