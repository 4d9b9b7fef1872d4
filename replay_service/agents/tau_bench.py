"""The results of tau-bench (rows with `traj`) and of tau2-bench (`simulations`): the agent's side of each."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.agents.common.chatlog import ChatLog, messages_of, once_each, turn_of
from replay_service.agents.common.reader import Errored, Reader
from replay_service.agents.common.values import decoded, dig, id_of, number_of, reward_of, timing_of
from replay_service.agents.profile import Profile
from replay_service.dialects.base import objects
from replay_service.files.records import LogFile
from replay_service.trajectory import Trajectory, Turn

_NAME = "tau-bench"


def _read(file: LogFile) -> Iterator[Trajectory | Errored]:
    warn = once_each(file)
    for record in file.records():
        if record.get("traj") is not None:
            yield _row(record, warn)
        else:
            for simulation in objects(record, "simulations") if "simulations" in record else [record]:
                yield _simulation(simulation, record.get("info"), warn)


def _row(row: dict[str, Any], warn: Callable[[str], None]) -> Trajectory | Errored:
    log = ChatLog(warn=warn)
    log.take(decoded(row["traj"]))
    policy = next((message.text for message in log.messages if message.role == "system"), "")  # one for each domain
    run = _trajectory(log, row["task_id"], row.get("reward"), policy and f"{zlib.crc32(jsontext.dumps(policy)):08x}")
    error = dig(row, "info", "error")
    return Errored(run, str(error)[:200]) if error else run


def _simulation(simulation: dict[str, Any], info: Any, warn: Callable[[str], None]) -> Trajectory | Errored:
    log = ChatLog(warn=warn)
    if simulation.get("ticks"):
        warn("a voice simulation's `ticks` are not understood and are not served")
    listed = decoded(simulation["messages"]) or ()
    for message in (item for entry in listed for item in entry.get("tool_messages") or [entry]):
        if message.get("requestor") == "user" or (message["role"] == "user" and message.get("tool_calls")):
            continue  # the simulated user works its own device, unseen by the agent
        if message["role"] == "assistant" and (log.messages or message.get("raw_data") or message.get("tool_calls")):
            log.report(log.reply(_reply(message)), message)
        else:  # also the fixed greeting that opens a simulation
            log.add(*messages_of({**message, "tool_call_id": message.get("id")}))
    domain, reward = dig(info, "environment_info", "domain_name"), dig(simulation, "reward_info", "reward")
    run = replace(_trajectory(log, simulation["task_id"], reward, domain), model=dig(info, "agent_info", "llm"))
    return Errored(run, "infrastructure_error") if simulation["termination_reason"] == "infrastructure_error" else run


def _reply(message: dict[str, Any]) -> Turn:
    """`raw_data` is the provider's response, or in older results its first choice."""
    raw = message.get("raw_data") or {}
    choice = next(iter(objects(raw, "choices")), raw)
    usage = raw.get("usage") or message.get("usage")
    turn = turn_of(choice.get("message") or message, choice.get("finish_reason"), usage)
    return replace(turn, timing=timing_of(duration=number_of(message.get("generation_time_seconds"))))


def _trajectory(log: ChatLog, task_id: Any, reward: Any, domain: str | None) -> Trajectory:
    """Each domain numbers its tasks from 0, and the simulated user words a task anew in each trial."""
    run = Trajectory(log.turns, id_of(task_id), agent=_NAME, reward=reward_of(reward), trailing=log.trailing)
    return replace(run, task_set=domain or _NAME)


def _recognises(record: dict[str, Any]) -> bool:
    simulations = record.get("simulations")
    run = simulations[0] if isinstance(simulations, list) and simulations else record
    if dig(run, "task_id") is None:
        return False
    return isinstance(run.get("traj"), list | str) or run.keys() >= {"messages", "termination_reason", "reward_info"}


PROFILE = Profile(
    name=_NAME,
    readers=(Reader(name=_NAME, recognises=_recognises, read=_read, marks=rb'"traj"\s*:\s*\[|"user_info"\s*:\s*\{'),),
    log_lacks=frozenset({"system"}),
)
