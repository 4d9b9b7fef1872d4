"""Brings the lines of an older recording to today's version. Version 2 only added fields to version 1."""

from collections.abc import Iterable, Mapping
from typing import Any

from replay_service import jsontext
from replay_service.trajectory import Tool

_LACKS = [
    "fields",
    "tool settings",
    "echo",
    "key order",
    "field labels",
    "field instructions",
    "field additional_tools",
]
_EMPTY = set(map(jsontext.short_hash, ["", [], {}]))


def from_version_2(line: Any) -> Any:
    """A parsed line. What is no line of ours stays as it is, and fails where it is validated."""
    if not isinstance(line, dict):
        return line
    line.pop("removed", None)  # fingerprints of redacted text, which matching has no use for
    turns = [line.get("turn")]
    if isinstance(run := line.get("trajectory"), dict):
        run.pop("removed", None)
        run.pop("alias", None)
        turns = run["turns"] if isinstance(run.get("turns"), list) else []
    for turn in turns:
        if isinstance(turn, dict) and isinstance(ask := turn.get("ask"), dict):
            turn["ask"] = _ask(ask)
    return line


def _ask(old: dict[str, Any]) -> dict[str, Any]:
    """Version 2 has a hash of each option that is no number or flag."""
    options = {**old.pop("options", {}), "seed": old.pop("seed", None)}
    form = {
        "stream": options.pop("stream", False),
        "include_usage": options.pop("include_usage", False),
        "choices": int(options.get("n", 1)),
    }
    if old.get("api") == "gemini":  # which has this as `candidateCount` too
        options.pop("n", None)
    held = {name: value for name, value in options.items() if value is not None and value not in _EMPTY}
    marked = {name: f"sha256:{value}" if isinstance(value, str) else value for name, value in held.items()}
    return {**old, **form, "options": marked, "lacks": _LACKS, "shape": old.get("shape") or ""}


def shape_in_version_2(options: Mapping[str, Any], tools: Iterable[Tool]) -> str:
    """The one hash that it has of a request's output format and of its tools' settings."""
    holders = [options.get("text"), options.get("output_config")]
    formats = [holder.get("format") for holder in holders if isinstance(holder, dict)]
    formats += map(options.get, ("response_format", "output_format", "responseSchema", "responseJsonSchema"))
    read = "type", "name", "description", "parameters", "input_schema", "function", "cache_control"
    settings = [{name: value for name, value in tool.items() if name not in read} for tool in tools]
    shape = [next(filter(None, formats), None), *filter(None, settings)]
    return jsontext.short_hash(shape) if any(shape) else ""
