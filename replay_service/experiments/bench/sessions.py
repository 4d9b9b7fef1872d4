"""The requests that a recorded agent sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice, takewhile
from typing import Any

from replay_service import jsontext
from replay_service.dialects.base import Split
from replay_service.dialects.chat import write_message
from replay_service.library.index import Library
from replay_service.trajectory import Message, Timing, Tool, Trajectory, Turn


@dataclass(frozen=True)
class SessionTurn:
    messages: Sequence[Message]
    tools: Sequence[Tool]
    reply: Turn
    recorded_gap: float | None  # before this request
    prefix_tokens: int | None  # shared with the request before

    def body(self, model: str, salt: str, max_tokens: int | None) -> bytes:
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
        return jsontext.dumps(body)


@dataclass(frozen=True)
class Session:
    instance: str
    attempt: int
    model: str | None
    steps: Sequence[SessionTurn]


def sessions_of(
    library: Library, max_trajectories: int | None, max_turns: int | None, split: Split | None
) -> list[Session]:
    sessions = []
    for entry in islice((entry for entry in library.entries if entry.turns), max_trajectories):
        trajectory = library.trajectory(entry.number)
        steps = _steps(trajectory, entry.name, max_turns, split)
        sessions.append(Session(entry.name, entry.attempt, trajectory.model, steps))
    return sessions


def _steps(trajectory: Trajectory, name: str, max_turns: int | None, split: Split | None) -> list[SessionTurn]:
    @cache
    def tokens_in(message: Message) -> int:
        texts = [message.text, *(call.name + call.arguments for call in message.calls)]
        return sum(count for text in texts for _, count in split(text)) if split else 0

    called = dict.fromkeys(call.name for turn in trajectory.turns for call in turn.calls)
    tools: Sequence[Tool] = [{"name": tool, "parameters": {"type": "object"}} for tool in called]
    steps: list[SessionTurn] = []
    for turn, request in islice(((t, request) for t, request in trajectory.requests() if not t.side), max_turns):
        if not any(message.role == "user" for message in request):  # a log without prompts
            request = [Message("user", f"# Task: {name}"), *request]
        tools = tools if turn.tools is None else turn.tools
        before = steps[-1] if steps else None
        shared = takewhile(
            lambda pair: pair[0] == pair[1], zip(before.messages if before else (), request, strict=False)
        )
        prefix_tokens = sum(tokens_in(message) for message, _ in shared) if split else None
        steps.append(
            SessionTurn(request, tools, turn, _gap(before.reply.timing if before else None, turn.timing), prefix_tokens)
        )
    return steps


def _gap(before: Timing | None, after: Timing | None) -> float | None:
    if before is None or after is None or before.started is None or after.started is None:
        return None
    return max(0.0, after.started - before.started - (before.duration or 0))
