"""Small values that many logs hold, each in a spelling of its own."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from replay_service import jsontext
from replay_service.dialects.base import tool_of
from replay_service.trajectory import Timing, Tool

_MAX_SECONDS = 1e11
_LONGEST_CALL = 7 * 86_400  # seconds. A longer one comes of two clocks or two units


def dig(source: Any, *path: str) -> Any:
    """An optional value in nested objects."""
    for name in path:
        source = source.get(name) if isinstance(source, dict) else None
    return source


def first_of(source: Mapping[str, Any], *names: str) -> Any:
    """The value under the first of several spellings of a name."""
    return next((source[name] for name in names if source.get(name) is not None), None)


def decoded(value: Any) -> Any:
    """A list or an object, which data sets often keep as JSON text."""
    return jsontext.loads(value.strip() or "null") if isinstance(value, str) else value


def decoded_or_text(value: Any) -> Any:
    """As `decoded`, for a field that may also hold prose."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return jsontext.loads(value)
    return value


def number_of(value: Any) -> float | None:
    """From a number or its text. None for NaN and infinity too."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None


def reward_of(value: Any) -> float | None:
    if not isinstance(value, int | float | None):
        raise ValueError(f"a reward must be a number, not {value!r:.40}")
    return number_of(value)


def id_of(value: Any) -> str | None:
    if isinstance(value, float) and value.is_integer():  # as pandas writes a column with gaps
        value = int(value)
    if value is None or value == "":
        return None
    if type(value) not in (str, int):
        raise ValueError(f"an id must be a string or a whole number, not {value!r:.40}")
    return str(value)


def seconds_of(milliseconds: Any) -> float | None:
    number = number_of(milliseconds)
    return None if number is None else number / 1000


def moment_of(value: Any) -> float | None:
    """Unix time, from itself or from an ISO date that names its zone."""
    if not isinstance(value, str):
        return number_of(value)
    try:
        moment = datetime.fromisoformat(value)
    except ValueError:
        return None
    return moment.timestamp() if moment.tzinfo else None


def timing_of(
    started: float | None = None, *, ended: float | None = None, duration: float | None = None
) -> Timing | None:
    """Whatever of it is plausible: clocks jump, and some logs write 0 for "never"."""
    if started is not None and not 0 < started < _MAX_SECONDS:
        started = None
    if duration is None and started is not None and ended is not None:
        duration = round(ended - started, 6)
    if duration is not None and not 0 <= duration < _LONGEST_CALL:
        duration = None
    return None if started is None and duration is None else Timing(started, None, duration)


def tools_of(definitions: Any) -> tuple[Tool, ...] | None:
    """Tool definitions in OpenAI's nested shape, its flat one, or Anthropic's."""
    if not isinstance(definitions := decoded_or_text(definitions), list):
        return None
    definitions = [{"name": item} if isinstance(item, str) else item for item in map(decoded_or_text, definitions)]
    flat = [definition.get("function") or definition for definition in definitions]
    tools = tuple(tool_of(tool, "input_schema" if tool.get("input_schema") else "parameters") for tool in flat)
    if not all(isinstance(tool["name"], str) for tool in tools):
        raise ValueError("a tool definition has no name")
    return tools
