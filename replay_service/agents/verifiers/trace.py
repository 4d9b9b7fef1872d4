"""The tree of messages in a verifiers v1 trace, sorted into runs: the agent's, and those of its helpers."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import compress, takewhile
from typing import Any

from msgspec.structs import replace

from replay_service.agents.common.chatlog import ChatLog, messages_of, turn_of, with_tokens
from replay_service.agents.common.values import dig, number_of, timing_of, tools_of
from replay_service.dialects.base import count_in, objects, with_all_reasoning
from replay_service.identity import identity
from replay_service.trajectory import Message, Turn, Usage


@dataclass
class _SampledNode:
    node: int
    request: list[Message]
    turn: Turn
    after: int | None  # the nearest sampled node above it
    root: dict[str, Any]


def runs_in(trace: dict[str, Any], warn: Callable[[str], None]) -> list[ChatLog]:
    """The main run first: it is the one that made the last call."""
    calls = _calls(trace)
    continued = {call.after for call in calls}
    runs: list[ChatLog] = []
    run_at: dict[Hashable, ChatLog] = {}  # by node, by reply, and by opening
    run = ChatLog()
    handed_over = False
    for call, following in zip(calls, [*calls[1:], None], strict=False):
        opening = tuple(takewhile(lambda message: message.role != "assistant", call.request))
        replies = [identity(message) for message in call.request if message.role == "assistant"]
        known = run if handed_over else run_at.get(call.after) or run_at.get(replies[-1] if replies else opening)
        run = known or ChatLog(tools_of(call.root.get("tools") or (None if runs else trace.get("tools"))), warn)
        if not known:
            runs.append(run)
        handed_over = bool(replies and following and call.node not in continued and _summarises(call, following))
        if handed_over:
            run.side_call(call.turn, call.request)
        else:
            run.messages = list(call.request)
            run.report(run.reply(call.turn), trace["nodes"][call.node]["message"])
        run_at[call.node] = run_at[opening] = run_at[identity(call.turn.as_message())] = run
    return [run, *(other for other in runs if other is not run)]


def _summarises(call: _SampledNode, following: _SampledNode) -> bool:
    """After a compaction the next call starts a new branch, with the summary in a user message."""
    summary = call.turn.text.strip()
    if not summary or call.turn.calls or call.request[-1].role != "user" or following.after is not None:
        return False
    return any(message.role == "user" and summary in message.text for message in following.request)


def _calls(trace: dict[str, Any]) -> list[_SampledNode]:
    nodes = objects(trace, "nodes")
    details = {call.get("node"): call for call in objects(trace, "calls")}
    messages = [messages_of(node["message"]) for node in nodes]
    calls = []
    for index, node in enumerate(nodes):
        if node.get("sampled"):
            path = _ancestors(nodes, index)
            detail = details.get(index, node)  # the older layout has usage and finish reason on the node
            timing = timing_of(number_of(dig(detail, "time", "start")), ended=number_of(dig(detail, "time", "end")))
            turn = turn_of(node["message"], detail.get("finish_reason"))
            if any(mask := node.get("mask") or ()):  # the node's ids start with those of the chat template
                start, ids = mask.index(True), node["token_ids"]
                before = [id_ for ancestor in reversed(path) for id_ in nodes[ancestor].get("token_ids") or ()]
                turn = with_tokens(turn, before + ids[:start], list(compress(ids, mask)), node.get("logprobs"))
            calls.append(
                _SampledNode(
                    index,
                    [message for ancestor in reversed(path) for message in messages[ancestor]],
                    replace(turn, usage=_usage(detail.get("usage")), timing=timing),
                    next((ancestor for ancestor in path if nodes[ancestor].get("sampled")), None),
                    nodes[path[-1] if path else index],
                )
            )
    return calls


def _ancestors(nodes: list[dict[str, Any]], index: int) -> list[int]:
    """From the parent up to the root."""
    path = []
    while (parent := nodes[index].get("parent")) is not None:
        if not 0 <= parent < index:
            raise ValueError(f"node {index} has the parent {parent}, which is no earlier node")
        path.append(index := parent)
    return path


def _usage(usage: Any) -> Usage | None:
    if not usage:
        return None
    cached, reasoning = count_in(usage, "cached_input_tokens"), count_in(usage, "reasoning_tokens")
    prompt, completion = count_in(usage, "prompt_tokens") + cached, count_in(usage, "completion_tokens")
    return with_all_reasoning(Usage(prompt, completion, cached, 0, reasoning))
