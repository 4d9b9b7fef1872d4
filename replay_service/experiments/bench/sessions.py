"""The requests that a recorded agent sent."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from replay_service.catalog.store import Catalog
from replay_service.dialects.chat import write_message
from replay_service.experiments.bench.prompts import PromptCount, PromptCounter
from replay_service.trajectory import Message, Timing, Tool, Trajectory, Turn

SALT_LENGTH = 16


def new_salt() -> str:
    return secrets.token_hex(SALT_LENGTH // 2)


@dataclass(frozen=True)
class SessionTurn:
    messages: Sequence[Message]
    tools: Sequence[Tool]
    reply: Turn
    recorded_gap: float | None  # before this request
    prompt: PromptCount | None = None

    def body(self, model: str, salt: str, max_tokens: int | None) -> dict[str, Any]:
        """`salt` leads the prompt, so that a server's prefix cache holds nothing from an earlier session."""
        messages = [write_message(message) for message in self.messages]
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        messages[0]["content"] = f"{salt}\n{messages[0]['content']}"
        body: dict[str, Any] = {"model": model, "messages": messages, "stream": True}
        body["stream_options"] = {"include_usage": True}
        if self.tools:
            functions = [{name: value for name, value in tool.items() if value is not None} for tool in self.tools]
            body["tools"] = [{"type": "function", "function": function} for function in functions]
        if max_tokens:
            body["max_tokens"] = max_tokens
        return body


@dataclass(frozen=True)
class Session:
    instance: str
    attempt: int
    model: str | None
    steps: Sequence[SessionTurn]


def sessions_of(
    catalog: Catalog, max_trajectories: int | None, max_turns: int | None, counter: PromptCounter | None
) -> list[Session]:
    sessions = []
    for entry in islice((entry for entry in catalog.recordings() if entry.turns), max_trajectories):
        trajectory = catalog.trajectory(entry)
        steps = _steps(trajectory, entry.name, max_turns)
        if counter:
            salt = new_salt()
            counts = counter.counts(step.body("", salt, None) for step in steps)
            steps = [replace(step, prompt=count) for step, count in zip(steps, counts, strict=True)]
        sessions.append(Session(entry.name, entry.attempt, trajectory.model, steps))
    return sessions


def _steps(trajectory: Trajectory, name: str, max_turns: int | None) -> list[SessionTurn]:
    called = dict.fromkeys(call.name for turn in trajectory.turns for call in turn.calls)
    tools: Sequence[Tool] = [{"name": tool, "parameters": {"type": "object"}} for tool in called]
    steps: list[SessionTurn] = []
    for turn, request in islice(((t, request) for t, request in trajectory.requests() if not t.side), max_turns):
        if not any(message.role == "user" for message in request):  # a log without prompts
            request = [Message("user", f"# Task: {name}"), *request]
        tools = tools if turn.tools is None else turn.tools
        gap = _gap(steps[-1].reply.timing if steps else None, turn.timing)
        steps.append(SessionTurn(messages=request, tools=tools, reply=turn, recorded_gap=gap))
    return steps


def _gap(before: Timing | None, after: Timing | None) -> float | None:
    if before is None or after is None or before.started is None or after.started is None:
        return None
    return max(0.0, after.started - before.started - (before.duration or 0))
