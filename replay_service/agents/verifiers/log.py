"""verifiers: `results.jsonl` of v0, and `traces.jsonl` of v1 with one trace or one episode a line."""

import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from replay_service.agents.common.chatlog import ChatLog, messages_of, once_each
from replay_service.agents.common.reader import Errored, Reader
from replay_service.agents.common.values import dig, id_of, number_of, reward_of, timing_of, tools_of
from replay_service.agents.verifiers.trace import runs_in
from replay_service.dialects.base import count_in, objects
from replay_service.files.records import LogFile
from replay_service.trajectory import Trajectory, Usage

_TRACE_VERSION = 1
_LONGEST_ERROR = 600


def _read(file: LogFile) -> Iterator[Trajectory | Errored]:
    warn = once_each(file)
    for row in file.records():
        if "traces" in row:
            traces = objects(row, "traces")
            if not traces:
                yield _outcome(Trajectory((), _task_id(dig(row, "task", "data"))), _failure(row))
            # A simulated user or a judge is not trainable. Its calls are served, but it is no trial of its own.
            agents = [trace for trace in traces if dig(trace, "agent", "trainable") is not False]
            agents = agents or [trace for trace in traces if trace.get("rewards")] or traces
            for trace in traces:
                helped = None if trace in agents else agents[0]
                yield from _read_trace(trace, _failure(trace) or _failure(row), file, warn, helped)
        elif "nodes" in row:
            yield from _read_trace(row, _failure(row), file, warn)
        else:
            yield _outcome(_rollout(row, warn), _error_text(row["error"]) if row.get("error") else None)


def _outcome(trajectory: Trajectory, failure: str | None) -> Trajectory | Errored:
    return Errored(trajectory, failure) if failure else trajectory


def _failure(record: dict[str, Any]) -> str | None:
    errors = record.get("errors")
    if record.get("ok", not errors):
        return None
    return _error_text(errors[-1]) if errors else str(record.get("stop_condition") or "not ok")


def _error_text(error: Any) -> str:
    """Cut at a word: half a key could not be told for one."""
    kind, message = dig(error, "type") or dig(error, "error"), dig(error, "message") or dig(error, "error_chain_str")
    return textwrap.shorten(": ".join(str(part) for part in (kind, message) if part) or str(error), _LONGEST_ERROR)


def _read_trace(
    trace: dict[str, Any],
    failure: str | None,
    file: LogFile,
    warn: Callable[[str], None],
    helped: dict[str, Any] | None = None,
) -> Iterator[Trajectory | Errored]:
    if trace.get("version", 1) > _TRACE_VERSION:
        raise file.error(f"trace version {trace['version']} is newer than this release reads")
    task = dig(helped or trace, "task", "data") or trace.get("task")
    scores = [
        reward["score"] * reward.get("weight", 1) if isinstance(reward, dict) else reward
        for reward in (trace.get("rewards") or {}).values()
        if reward is not None
    ]
    named = {name: dig(r, "score") if isinstance(r, dict) else r for name, r in (trace.get("rewards") or {}).items()}
    model = next((call["model"] for call in objects(trace, "calls") if call.get("model")), None)
    session = id_of(trace.get("id"))
    parent = (id_of(helped.get("id")) or "episode") if helped else None
    for number, log in enumerate(runs_in(trace, warn)):
        trajectory = Trajectory(
            log.turns,
            _task_id(task),
            model=model,
            agent="verifiers",
            reward=number_of(sum(scores)) if scores else None,
            session=f"{session}/{number}" if number else session,
            parent_session=session if number else parent,
            trailing=log.trailing,
            cut_short=bool(trace.get("is_timeout")),
            rewards={name: score for name, value in named.items() if (score := number_of(value)) is not None},
            task_set=id_of(dig(helped or trace, "task", "hash")),  # a simulated user words a task anew each time
        )
        yield _outcome(trajectory, failure)


def _task_id(task: Any) -> str | None:
    """`idx` is only the task's place in the set that was loaded."""
    own = dig(task, "id")
    return (id_of(own) if isinstance(own, str | int) else None) or id_of(dig(task, "idx"))


def _rollout(row: dict[str, Any], warn: Callable[[str], None]) -> Trajectory:
    """v0. An assistant message in the prompt is an example, not a reply."""
    log = ChatLog(tools_of(row.get("tool_defs") or row.get("oai_tools") or dig(row, "info", "oai_tools")), warn)
    for message in _messages(row, "prompt", "user"):
        log.add(*messages_of(message))
    log.take(_messages(row, "completion", "assistant"))
    turns = list(log.turns)
    spans = dig(row, "timing", "model", "spans") or ()
    if len(spans) == len(turns):
        turns = [
            replace(turn, timing=timing_of(number_of(span.get("start")), ended=number_of(span.get("end"))))
            for turn, span in zip(turns, spans, strict=True)
        ]
    if len(turns) == 1:  # only then does a fact about the rollout describe a call
        if total := row.get("token_usage"):
            turns[0] = replace(turns[0], usage=Usage(count_in(total, "input_tokens"), count_in(total, "output_tokens")))
        if row.get("is_truncated") and row.get("stop_condition") != "prompt_too_long":
            turns[0] = replace(turns[0], finish_reason="length")
    instance_id = id_of(row.get("example_id", row.get("id")))
    reward = reward_of(row.get("reward"))
    return Trajectory(tuple(turns), instance_id, None, row.get("model"), "verifiers", reward, trailing=log.trailing)


def _messages(row: dict[str, Any], field: str, role: str) -> list[dict[str, Any]]:
    value = row[field]
    return (
        [{"role": role, "content": value}] if value and isinstance(value, str) else objects(row, field) if value else []
    )


def _recognises(record: dict[str, Any]) -> bool:
    fields = record.keys()
    return (
        fields >= {"prompt", "completion", "reward"}
        or fields >= {"traces", "task"}
        or fields >= {"nodes", "task", "id"}
    )


READER = Reader(
    name="verifiers", recognises=_recognises, read=_read, marks=rb'"(traces|completion)"\s*:\s*\[|"sampled"\s*:'
)
