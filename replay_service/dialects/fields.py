"""The fields of a request that our typed view does not read. They are kept, so that a change in any is noticed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.secrets import REDACTED
from replay_service.trajectory import BOOKKEEPING, IDS, Fields, Message, Tool

# These say how a request travels and who sent it, and ask nothing of the model. They are neither kept nor compared.
CARRIAGE = ("stream", "stream_options", "user", "metadata", "client_metadata", "safety_identifier", "prompt_cache_key")
PARTS = "parts"  # the field that tells how a message's text was split up

_MAY_HOLD_A_KEY = re.compile(r"(?i)(?:authorization|auth|token|secret|password|key|headers|env|url|credentials?)$")
_SCHEMAS = ("parameters", "schema", "responseSchema", "responseJsonSchema")
_TEXT_TYPES = (None, "text", "input_text", "output_text")
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")
_LONGEST_KEPT = 80  # characters of an item's field. A longer one is kept as a hash


def options_of(request: Mapping[str, Any], *read: str) -> dict[str, Any]:
    return {name: value for name, value in request.items() if name not in (*CARRIAGE, *read) and not _is_empty(value)}


def hashed(value: Any) -> str:
    return REDACTED if REDACTED in str(value) else f"sha256:{jsontext.short_hash(value)}"


def kept(value: Any, name: str = "", hides: bool = False) -> Any:
    """A value as a recording keeps it: with a hash for each text whose name says that it may be a key."""
    if name in _SCHEMAS:
        return value
    hides = hides or _MAY_HOLD_A_KEY.search(name) is not None
    if isinstance(value, dict):
        return {inner: kept(item, inner, hides) for inner, item in value.items()}
    if isinstance(value, list):
        return [kept(item, "", hides) for item in value]
    return hashed(value) if hides and value and isinstance(value, str) else value


def kept_tools(tools: Iterable[Tool]) -> tuple[Tool, ...]:
    return tuple(map(kept, tools))


def spelled_plainly(value: Any, left_out: Sequence[str] = (), has_names: bool = False) -> Any:
    """Without the fields that are null or empty. A schema's `properties` stay, since their names say something."""
    if isinstance(value, dict):
        items = ((name, spelled_plainly(item, left_out, name == "properties")) for name, item in value.items())
        return {name: item for name, item in items if has_names or not (_is_empty(item) or name in left_out)}
    if isinstance(value, list | tuple):
        return [spelled_plainly(item, left_out) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def other_fields(rests: Sequence[Mapping[str, Any]], content: Any = None) -> Fields:
    """`rests` are an item and its calls, less what has been read of them. `content` is its text, or its blocks."""
    if not isinstance(content, list) and all(name in IDS for rest in rests for name in rest):
        return {}
    blocks = [{"text": b} if isinstance(b, str) else b for b in content] if isinstance(content, list) else []
    values: defaultdict[str, list[Any]] = defaultdict(list)
    for holders in (rests, list(map(_rest_of_block, blocks))):
        for place, holder in enumerate(reversed(holders)):  # agents put their own blocks in front
            for name, value in holder.items():
                if name not in IDS and not _is_empty(value := spelled_plainly(value)):
                    values[name].append({"from the end": place, "is": value} if place else value)
    sizes = [len(b["text"]) if isinstance(b.get("text"), str) else 0 for b in blocks if not _is_reasoning(b)]
    if len(sizes) > 1 and any(sizes[1:]):
        values[PARTS].append(sizes)
    return {name: _as_text(name, found[0] if len(found) == 1 else found) for name, found in values.items()}


def with_fields(message: Message, fields: Fields) -> Message:
    return replace(message, fields=fields) if fields else message


def _rest_of_block(block: Mapping[str, Any]) -> Mapping[str, Any]:
    if _is_reasoning(block):
        return {"reasoning": {name: value for name, value in block.items() if name not in IDS}}
    if "text" in block or block.get("type") == "refusal":
        is_plain = block.get("type") in _TEXT_TYPES
        return {name: v for name, v in block.items() if name not in ("text", "refusal", is_plain and "type")}
    return {name: block[name] for name in BOOKKEEPING if name in block}  # the rest is an attachment


def _is_reasoning(block: Mapping[str, Any]) -> bool:
    return block.get("type") in _REASONING_TYPES


def _is_empty(value: Any) -> bool:
    return value is None or (not value and isinstance(value, str | list | dict))


def _as_text(name: str, value: Any) -> str:
    text = jsontext.abridged(kept(value, name))
    return text if len(text) <= _LONGEST_KEPT and REDACTED not in text else hashed(value)
