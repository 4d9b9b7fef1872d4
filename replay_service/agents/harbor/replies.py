"""A model's reply and its tools' results, from the ATIF steps of one call."""

from collections.abc import Iterator, Sequence
from typing import Any

from replay_service import jsontext
from replay_service.agents import claude_code, codex, openhands
from replay_service.agents.common.chatlog import with_tokens
from replay_service.agents.common.values import dig
from replay_service.agents.harbor.steps import Step, has_caption, results_of
from replay_service.dialects import messages, responses
from replay_service.dialects.base import count_in, objects, optional, text_of, with_all_reasoning
from replay_service.files.records import LogFile
from replay_service.trajectory import FinishReason, Message, Opaque, Part, Reasoning, Text, ToolCall, Turn, Usage

_STEP_FIELDS = {"step_id", "timestamp", "source", "model_name", "reasoning_effort", "message", "reasoning_content"}
_STEP_FIELDS |= {"tool_calls", "observation", "metrics", "is_copied_context", "llm_call_count", "extra"}
_CALL_FIELDS = {"tool_call_id", "function_name", "arguments", "extra"}
_SAMPLED = ("prompt_token_ids", "completion_token_ids", "logprobs")
_FINISH_REASONS: dict[str, FinishReason] = {"max_tokens": "length", "refusal": "content_filter", "pause_turn": "pause"}
# The converter writes these blocks into the text, as JSON.
_INLINED_BLOCKS = ('{"type": "redacted_thinking"', '{"type": "server_tool_use"', '{"type": "web_search_tool_result"')


def reply_of(steps: Sequence[Step], agent: str) -> Turn:
    parts: list[Part] = []
    rebuilt = False
    for step in steps:
        calls = objects(step, "tool_calls")
        if reasoning := optional(step, "reasoning_content", str):
            parts.append(Reasoning(reasoning))
        if has_caption(step) or (agent == openhands.PROFILE.name and calls):
            rebuilt = True
        else:
            parts += _text_parts(text_of(step.get("message")), agent)
        parts += [_call(call, step, agent) for call in calls]
        rebuilt |= not all(isinstance(_arguments(call, step), str) for call in calls)
    usages = filter(None, (usage_of(step) for step in steps))
    usage = max(usages, key=lambda usage: usage.completion_tokens, default=None)  # early blocks count only themselves
    finish_reason = _FINISH_REASONS.get(str(dig(steps[-1], "extra", "stop_reason")), "stop")
    turn = Turn(parts=tuple(parts), finish_reason=finish_reason, usage=usage, rebuilt=rebuilt)
    sampled = (next(filter(None, (dig(step, "metrics", name) for step in steps)), None) for name in _SAMPLED)
    return with_tokens(turn, *sampled)


def warn_of_unread(step: Step, file: LogFile) -> None:
    unread = [f"the field `{name}`" for name in step if name not in _STEP_FIELDS and step[name]]
    for call in objects(step, "tool_calls"):
        unread += [f"a tool call's `{name}`" for name in call if name not in _CALL_FIELDS and call[name]]
    if isinstance(content := step.get("message"), list):
        unread += [f"a part of type `{p.get('type')}`" for p in content if isinstance(p, dict) and "text" not in p]
    if step.get("message") is None and not step.get("tool_calls"):
        unread.append("a `message`, which it lacks")
    if unread:
        file.warn(f"step {step.get('step_id')} is served without {', '.join(unread)[:200]}")


def _text_parts(text: str, agent: str) -> Iterator[Part]:
    if agent != claude_code.PROFILE.name or not any(start in text for start in _INLINED_BLOCKS):
        yield from [Text(text)] if text else []
        return
    for paragraph in text.split("\n\n"):
        if paragraph.startswith(_INLINED_BLOCKS) and (block := _object_in(paragraph)):
            yield from messages.read_parts([block])
        else:
            yield Text(paragraph)


def _object_in(text: str) -> Any:
    try:
        return jsontext.loads(text)
    except ValueError:
        return None


def _details(call_id: Any, step: Step) -> Any:
    """What Codex's converter keeps of a call beside the standard fields."""
    if details := dig(step, "extra", "tool_call_details", str(call_id)):
        return details
    return step.get("extra") if len(objects(step, "tool_calls")) == 1 else None


def _arguments(call: dict[str, Any], step: Step) -> Any:
    raw = dig(_details(call.get("tool_call_id"), step), "raw_arguments")
    return raw if isinstance(raw, str) else call.get("arguments")


def _call(call: dict[str, Any], step: Step, agent: str) -> Part:
    call_id, name, arguments = call.get("tool_call_id") or "", call["function_name"], _arguments(call, step)
    if agent != codex.PROFILE.name:
        return ToolCall(call_id, name, jsontext.arguments_text(arguments))
    if name == "web_search_call":  # the provider ran it
        action = {"type" if field == "action_type" else field: value for field, value in (arguments or {}).items()}
        return Opaque(
            responses.NAME, {"type": name, "id": call_id, "status": "completed", "action": action}, optional=True
        )
    item_type = dig(_details(call_id, step), "item_type")
    freeform = item_type == "custom_tool_call" if item_type else call.get("arguments") == {"input": arguments}
    return ToolCall(call_id, name, jsontext.arguments_text(arguments), freeform=freeform)


def usage_of(step: Step) -> Usage | None:
    metrics = step.get("metrics")
    prompt, completion = count_in(metrics, "prompt_tokens"), count_in(metrics, "completion_tokens")
    if not prompt and not completion:
        return None
    extra = dig(metrics, "extra")
    usage = Usage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        cached_tokens=count_in(metrics, "cached_tokens"),
        cache_write_tokens=count_in(extra, "cache_creation_input_tokens")
        or count_in(extra, "cache_write_input_tokens"),
        reasoning_tokens=count_in(extra, "reasoning_tokens") or count_in(extra, "reasoning_output_tokens"),
    )
    return with_all_reasoning(usage)


def results_after(reply: Turn, steps: Sequence[Step]) -> list[Message]:
    """Without tool calls, the output goes back as a user message."""
    results = [(result, step) for step in steps for result in results_of(step) if result.get("content") is not None]
    if reply.calls:
        return [_tool_result(result, step) for result, step in results]
    return [Message("user", "\n".join(text_of(result["content"]) for result, _ in results))] if results else []


def _tool_result(result: dict[str, Any], step: Step) -> Message:
    call_id = result.get("source_call_id")
    extra = result.get("extra") or _details(call_id, step)
    metadata = dig(extra, "tool_result_metadata") or dig(extra, "metadata") or dig(extra, "tool_metadata")
    is_error, exit_code = dig(extra, "tool_result_is_error"), dig(metadata, "exit_code")
    return Message(
        role="tool",
        text=text_of(dig(metadata, "raw_tool_result", "content") or result["content"]),
        call_id=call_id,
        is_error=is_error if isinstance(is_error, bool) else None,
        exit_code=exit_code if type(exit_code) is int else None,
    )
