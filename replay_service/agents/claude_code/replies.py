"""Which of Claude Code's lines make up one reply. A call is one line for each block, and results may come between."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from replay_service.agents.common.values import dig
from replay_service.dialects import messages

Record = dict[str, Any]


def blocks_in(record: Record) -> list[Record]:
    content = dig(record, "message", "content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []


def is_prompt(record: Record) -> bool:
    is_result = any("tool_use_id" in block for block in blocks_in(record))
    return record.get("type") == "user" and not record.get("isMeta") and not is_result


class _ReplyLine(NamedTuple):
    position: int
    follows_prompt: bool  # since the last line with its ids
    follows_result: bool
    tokens: int  # of the prompt
    stop_reason: str | None
    is_call: bool


def reply_starts(records: Sequence[Record]) -> dict[int, int]:
    """For the position of each assistant's line, that of its reply's first line."""
    by_ids: defaultdict[Hashable, list[_ReplyLine]] = defaultdict(list)
    last_prompt = last_result = -1
    for position, record in enumerate(records):
        if record.get("type") == "assistant":
            message = record["message"]
            same = by_ids[message.get("id"), record.get("requestRef") or record.get("requestId")]
            before, usage = same[-1].position if same else position, messages.read_usage(message.get("usage"))
            is_call = any(block.get("type") == "tool_use" for block in blocks_in(record)[:1])
            tokens, stop_reason = usage.prompt_tokens if usage else 0, message.get("stop_reason")
            same.append(_ReplyLine(position, before < last_prompt, before < last_result, tokens, stop_reason, is_call))
        elif is_prompt(record):
            last_prompt = position
        elif record.get("type") == "user":
            last_result = position
    starts = {}
    has_counts = len({line.tokens for lines in by_ids.values() for line in lines} - {0}) > 1
    for lines in by_ids.values():
        pairs = list(zip(lines, [lines[0], *lines], strict=False))
        # The token count of the prompt grows with each call, unless a relay makes that up too.
        may_start = [
            line.follows_result and not (has_counts and 0 < line.tokens == before.tokens) for line, before in pairs
        ]
        is_shared = any(
            line.follows_prompt or (may and _shows_another_call(line, before, len(by_ids) == 1))
            for (line, before), may in zip(pairs, may_start, strict=True)
        )
        start = lines[0].position
        for line, may in zip(lines, may_start, strict=True):
            starts[line.position] = start = line.position if line.follows_prompt or (is_shared and may) else start
    return starts


def _shows_another_call(line: _ReplyLine, before: _ReplyLine, is_only_id: bool) -> bool:
    """Some relays give every reply one id. Within a call, only a further tool call comes after a result."""
    is_counted = is_only_id or before.stop_reason is not None  # an early block's count may be an estimate
    return not line.is_call or (is_counted and 0 not in (line.tokens, before.tokens) and line.tokens != before.tokens)
