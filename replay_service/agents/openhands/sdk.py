"""The OpenHands SDK's events, which are typed by `kind`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from replay_service.agents.common.chatlog import ChatLog, turn_of
from replay_service.agents.common.values import dig, first_of, number_of, timing_of
from replay_service.agents.openhands import summaries
from replay_service.dialects import responses
from replay_service.dialects.base import content_of, count_in, objects, text_of, with_all_reasoning
from replay_service.trajectory import Attachment, Message, Text, Trajectory, Turn, Usage

Event = dict[str, Any]

_NO_PARENT = "__root__"

# Events from the agent that no request holds.
_BOOKKEEPING = ("TokenEvent", "StreamingDeltaEvent", "LLMCompletionLogEvent", "ConversationErrorEvent")


def is_event(value: Any) -> bool:
    return isinstance(dig(value, "kind"), str) and dig(value, "source") in ("user", "agent", "environment", "hook")


def by_response(metrics: list[Any], name: str) -> defaultdict[Any, Iterator[Any]]:
    """The entries of each response id in their order, since a relay may give every reply one id."""
    listed: defaultdict[Any, list[Any]] = defaultdict(list)
    for entry in (entry for of_model in metrics for entry in dig(of_model, name) or ()):
        listed[entry.get("response_id")].append(entry)
    return defaultdict(lambda: iter(()), {key: iter(entries) for key, entries in listed.items()})


class _Conversation:
    def __init__(self, metrics: list[Any], warn: Callable[[str], None]) -> None:
        self.log = ChatLog(warn=warn)
        self._warn = warn
        # What the model sees: each event with its message. The calls of one reply after the first have no message.
        self._view: list[tuple[Event, Message | None]] = []
        self._usages, self._latencies = by_response(metrics, "token_usages"), by_response(metrics, "response_latencies")

    def take(self, events: list[Event]) -> None:
        for batch, grouped in groupby(filter(_concerns_the_model, events), _batch_of):
            if batch is not None:
                self._take_reply(list(grouped))
                continue
            for event in grouped:
                if event["kind"] == "Condensation":
                    self._condense(event)
                elif message := _message_of(event):
                    self._view.append((event, message))
                    self._send(message)
                else:
                    self._warn(f"the agent's event of kind {event['kind']!r:.60} is not understood and is not served")

    def _take_reply(self, events: list[Event]) -> None:
        turn = self.log.reply(self._measured(_reply_of(events), events[0]))
        self.log.report(turn)
        self._view += [(event, None if n else turn.as_message()) for n, event in enumerate(events)]

    def _condense(self, event: Event) -> None:
        summary, ids = event.get("summary"), set(event.get("forgotten_event_ids") or ())
        if summary:
            prompt = summaries.prompt_for(seen for seen in self._view if seen[0].get("id") in ids)
            self.log.side_call(self._measured(Turn((Text(summary),)), event), [prompt])
        self._view = [seen for seen in self._view if seen[0].get("id") not in ids]
        if summary is not None and event.get("summary_offset") is not None:
            stand_in = {"id": f"{event.get('id')}-summary", "kind": "CondensationSummaryEvent", "source": "environment"}
            self._view.insert(event["summary_offset"], (stand_in, Message("user", summary)))
        self.log.messages = []
        for message in filter(None, (message for _, message in self._view)):
            self._send(message)

    def _send(self, message: Message) -> None:
        """User messages in a row are sent as one."""
        if self.log.messages and message.role == self.log.messages[-1].role == "user":
            before = self.log.messages.pop()
            message = Message("user", before.text + message.text, attachments=before.attachments + message.attachments)
        self.log.add(message)

    def _measured(self, turn: Turn, event: Event) -> Turn:
        response_id = event.get("llm_response_id")
        counts = next(self._usages[response_id], None)
        usage = Usage(
            prompt_tokens=count_in(counts, "prompt_tokens"),
            completion_tokens=count_in(counts, "completion_tokens"),
            cached_tokens=count_in(counts, "cache_read_tokens"),
            cache_write_tokens=count_in(counts, "cache_write_tokens"),
            reasoning_tokens=count_in(counts, "reasoning_tokens"),
        )
        timing = timing_of(duration=number_of(dig(next(self._latencies[response_id], None), "latency")))
        return replace(turn, usage=with_all_reasoning(usage) if counts else None, timing=timing)


def _concerns_the_model(event: Event) -> bool:
    if event["kind"] == "Condensation" or event.get("llm_message") or event.get("tool_call_id"):
        return True
    return event["kind"] == "SystemPromptEvent" or (event["source"] == "agent" and event["kind"] not in _BOOKKEEPING)


def _batch_of(event: Event) -> object:
    """Equal for the events of one reply, and None for an event that is no reply."""
    if event["kind"] == "ActionEvent":
        return event.get("llm_response_id") or id(event)
    return id(event) if event["source"] == "agent" and dig(event, "llm_message", "role") == "assistant" else None


def _reply_of(events: list[Event]) -> Turn:
    """The first event of a reply has its text and its reasoning."""
    first = events[0]
    if first["kind"] == "ActionEvent":
        message = {**first, "content": first.get("thought"), "tool_calls": [event["tool_call"] for event in events]}
    else:
        message = first["llm_message"]
    turn = turn_of(
        {name: message.get(name) for name in ("content", "reasoning_content", "thinking_blocks", "tool_calls")}
    )
    if item := message.get("responses_reasoning_item"):
        summary = [{"type": "summary_text", "text": text} for text in item.get("summary") or ()]
        reasoning = {"type": "reasoning", "id": item.get("id"), "summary": summary}
        parts = responses.read_parts([{**reasoning, "encrypted_content": item.get("encrypted_content")}])
        turn = replace(turn, parts=(*parts, *turn.parts[bool(turn.reasoning) :]))
    return replace(turn, rebuilt=bool(turn.calls))  # the SDK mends arguments, and serialises them anew


def _message_of(event: Event) -> Message | None:
    added = objects(event, "extended_content")
    if event["kind"] == "SystemPromptEvent":
        return Message("system", text_of([event["system_prompt"], event.get("dynamic_context") or ""]))
    if message := event.get("llm_message"):
        text, attachments = _content_of([*objects(message, "content"), *added])
        return Message(message["role"], text, attachments=attachments)
    if observation := event.get("observation"):
        return _result_of(observation, event["tool_call_id"], added)
    if event["kind"] == "UserRejectObservation":
        return Message("tool", f"Action rejected: {event['rejection_reason']}", call_id=event["tool_call_id"])
    if event["kind"] == "AgentErrorEvent":
        return Message("tool", event["error"], call_id=event["tool_call_id"])
    return None


def _content_of(blocks: list[Any]) -> tuple[str, tuple[Attachment, ...]]:
    """With images as Chat Completions carries them."""
    images = [{"type": "image_url", "image_url": {"url": url}} for b in blocks for url in dig(b, "image_urls") or ()]
    return content_of([*(block for block in blocks if not dig(block, "image_urls")), *images])


def _result_of(observation: dict[str, Any], call_id: str, added: list[Any]) -> Message:
    content = first_of(observation, "content", "output") or ""
    text, attachments = _content_of(content if isinstance(content, list) else [content])
    shell = observation.get("metadata") or {}
    code = first_of(shell, "exit_code")
    if code is not None:
        text = f"{shell.get('prefix') or ''}{text}{shell.get('suffix') or ''}"
        for label, name in (
            ("Current working directory", "working_dir"),
            ("Python interpreter", "py_interpreter_path"),
        ):
            text += f"\n[{label}: {shell[name]}]" if shell.get(name) else ""
        code = None if code == -1 else code  # still running
        text += "" if code is None else f"\n[Command finished with exit code {code}]"
    return Message("tool", text + text_of(added), call_id=call_id, exit_code=code, attachments=attachments)


def _branch(events: list[Event], leaf: str | None) -> list[Event]:
    """The events that lead to `leaf`, or to the last one. An event that names no parent follows the one before."""
    positions = {event.get("id"): position for position, event in enumerate(events)}
    position = positions.get(leaf, len(events) - 1) if leaf else len(events) - 1
    while position + 1 < len(events) and events[position + 1].get("parent_id") in (None, events[position].get("id")):
        position += 1  # the state was saved before the last events
    branch = []
    while position >= 0:
        branch.append(events[position])
        parent = events[position].get("parent_id")
        if parent == _NO_PARENT:
            break
        position = min(positions.get(parent, position) if parent else position, position - 1)
    return branch[::-1]


def run_of(events: list[Event], state: dict[str, Any], warn: Callable[[str], None]) -> Trajectory:
    """`state` is a conversation's saved state, or an evaluation's row."""
    metrics = [state.get("metrics"), *(dig(state, "stats", "usage_to_metrics") or {}).values()]
    conversation = _Conversation(metrics, warn)
    conversation.take(_branch(events, state.get("leaf_event_id")))
    model = dig(state, "agent", "llm", "model") or dig(state, "metadata", "llm", "model")
    return Trajectory(conversation.log.turns, model=model, agent="openhands", trailing=conversation.log.trailing)
