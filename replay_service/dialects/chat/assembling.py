"""Chunks to the body that the same call would have had unstreamed."""

from collections.abc import Iterable, Sequence
from typing import Any

from replay_service import jsontext
from replay_service.dialects.base import (
    Json,
    merge_into,
    objects,
    without,
)
from replay_service.dialects.chat.fields import DONE, finish_reason_of
from replay_service.dialects.sse import SentEvent

_NAMING_FIELDS = ("role", "id", "type", "name", "format")  # some servers repeat these in every chunk


def assemble(events: Sequence[SentEvent]) -> Json | None:
    body: Json = {}
    choices: dict[int, Json] = {}
    for event in events:
        chunk = event.fields or {}
        for name, value in chunk.items():
            if value or name not in body:
                body[name] = value
        for piece in objects(chunk, "choices"):
            choice = choices.get(index := piece.get("index") or 0)
            if choice is None:
                choice = choices[index] = {"index": 0, "message": {"role": "assistant", "content": None}}
            merge_delta(choice["message"], piece.get("delta") or {})
            for name, value in piece.items():
                is_repeated = name in choice and (value is None or (type(value) is int and choice[name] is value))
                if not is_repeated and name not in ("delta", "message"):
                    merge_into(choice, {name: value}, lambda name: False)
    is_finished = choices and all(choice.get("finish_reason") for choice in choices.values())
    if not (is_finished or any(event.data == DONE.data for event in events) or body.get("error")):
        return None
    for choice in choices.values():
        if calls := choice["message"].get("tool_calls"):
            choice["message"]["tool_calls"] = [without(call, "index") for call in calls]
        choice["finish_reason"] = choice.get("finish_reason") or finish_reason_of(None, bool(calls))
    return body | {"object": "chat.completion", "choices": [choice for _, choice in sorted(choices.items())]}


def merge_delta(message: Json, delta: Json) -> None:
    for name, value in delta.items():
        known = message.get(name)
        if isinstance(value, str) and isinstance(known, str) and name not in _NAMING_FIELDS:
            message[name] = known + value
        elif name == "content" and known and value and list in (type(known), type(value)):
            message[name] = _joined_blocks([*_as_blocks(known), *_as_blocks(value)])
        elif name in ("tool_calls", "reasoning_details") and isinstance(value, list):
            message[name] = known or []
            for fragment in value:
                _merge_fragment(message[name], fragment)
        else:
            merge_into(message, {name: value}, lambda name: name not in _NAMING_FIELDS)


def _as_blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _joined_blocks(blocks: Iterable[Json]) -> list[Json]:
    """Successive pieces of text, or of thinking, as one block."""
    joined: list[Json] = []
    for block in blocks:
        kind, last = block.get("type"), joined[-1] if joined else {}
        if kind in ("text", "thinking") and last.keys() == block.keys() == {"type", kind}:
            whole = last[kind] + block[kind]
            joined[-1] = {**block, kind: _joined_blocks(whole) if isinstance(whole, list) else whole}
        else:
            joined.append(block)
    return joined


def _merge_fragment(items: list[Json], fragment: Json) -> None:
    """Add a piece of a call, or of a reasoning detail. An item keeps its first id: some servers change it."""
    item = next((item for item in reversed(items) if item.get("index") == fragment.get("index")), None)
    if item is None or _starts_another(item, fragment):
        items.append(item := {})
    old_name, new_name = _function_in(item).get("name"), _function_in(fragment).get("name")
    merge_into(item, without(fragment, "id") if item.get("id") else fragment, lambda name: name not in _NAMING_FIELDS)
    if old_name and new_name and old_name != new_name:  # the name itself comes in pieces
        _function_in(item)["name"] = old_name + new_name


def _function_in(call: Json) -> Json:
    return call.get("function") or call.get("custom") or {}


def _starts_another(item: Json, fragment: Json) -> bool:
    """Some servers give every call index 0 or none, and some of those give no id either."""
    if item.get("type") and fragment.get("type") and item["type"] != fragment["type"]:
        return True
    old, new = _function_in(item), _function_in(fragment)
    if not new.get("name"):
        return False
    if fragment.get("id") and fragment["id"] != item.get("id"):
        return True
    is_new = new["name"] != old.get("name") or bool(str(new.get("arguments") or "").strip())
    return is_new and _is_whole_json(old.get("arguments"))


def _is_whole_json(arguments: Any) -> bool:
    try:
        return isinstance(jsontext.loads(arguments) if isinstance(arguments, str) else arguments, dict)
    except ValueError:
        return False
