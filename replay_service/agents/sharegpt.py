"""ShareGPT rows, as LLaMA-Factory and Axolotl take them: each message has a speaker in `from` and a `value`."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.agents.common.chatlog import ChatLog, header_of, once_each
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import decoded, decoded_or_text, dig, first_of, tools_of
from replay_service.agents.profile import Profile
from replay_service.dialects.base import without
from replay_service.files.records import LogFile
from replay_service.trajectory import Trajectory

_LIST_FIELDS = ("conversations", "conversation", "messages", "trajectory", "items")
_SPEAKERS = {
    "system": ("system",),
    "user": ("human", "user"),
    "assistant": ("gpt", "assistant", "ai", "model", "chatgpt", "bard", "bing"),
    "call": ("function_call", "function-call", "tool_call"),
    "tool": ("observation", "tool", "function", "function_response", "function-response", "tool_response"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_TEXT_FIELDS = ("value", "content", "text", "system_prompt")


def _read(file: LogFile) -> Iterator[Trajectory]:
    warn = once_each(file)
    for row in file.records():
        log = ChatLog(tools_of(row.get("tools")), warn)
        log.take(_chat_messages(row, warn))
        yield replace(header_of(row), turns=log.turns, trailing=log.trailing)


def _chat_messages(row: dict[str, Any], warn: Callable[[str], None]) -> list[dict[str, Any]]:
    entries = decoded(first_of(row, *_LIST_FIELDS))
    if not isinstance(entries, list):
        raise ValueError("`conversations` must be a list")
    messages = [{"role": "system", "content": row["system"]}] if row.get("system") else []
    has_calls = False
    for entry in entries:
        speaker, value = first_of(entry, "from", "role"), first_of(entry, *_TEXT_FIELDS)
        if (role := _ROLES.get(str(speaker).lower())) is None:
            raise ValueError(f"the speaker {speaker!r:.40} is none of {', '.join(_ROLES)}")
        message = {**without(entry, "from", *_TEXT_FIELDS), "role": role, "content": value}
        if role == "call":
            message = {"role": "assistant", **_calls_in(value, warn)}
            if "tool_calls" in message and messages and messages[-1]["role"] == "assistant":  # one reply, in pieces
                before = messages.pop()
                message = {**before, "tool_calls": [*(before.get("tool_calls") or ()), *message["tool_calls"]]}
        elif role == "tool":
            text = value if isinstance(value, str | None) else jsontext.arguments_text(value)
            # An API takes a tool message only after a call. Where the call was text, so is its result.
            message |= {"role": "tool" if has_calls else "user", "content": text}
        elif role == "assistant" and isinstance(value, str) and "<tool_call>" in value:
            warn("a reply holds `<tool_call>` in its text; it is served as text")
        if message["role"] == "assistant":
            has_calls = bool(message.get("tool_calls"))
        messages.append(message)
    return messages


def _calls_in(value: Any, warn: Callable[[str], None]) -> dict[str, Any]:
    """One call or a list of them, as JSON, perhaps after a thought."""
    thought = ""
    if isinstance(value, str) and value.lstrip().startswith("<think>"):
        thought, _, rest = value.lstrip().removeprefix("<think>").partition("</think>")
        calls = decoded_or_text(rest)
    else:
        calls = decoded_or_text(value)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(dig(call, "name") or dig(call, "function") for call in calls):
        warn("a `function_call` is no JSON object with a name; it is served as text")
        return {"content": value}
    return {"tool_calls": calls, "reasoning_content": thought.strip()}


def _is_entry(value: Any) -> bool:
    if dig(value, "role") == "ai":  # as SWE-agent's published runs have it
        return any(name in value for name in _TEXT_FIELDS)
    return str(dig(value, "from")).lower() in _ROLES and "value" in value


def _recognises(record: dict[str, Any]) -> bool:
    entries = decoded_or_text(first_of(record, *_LIST_FIELDS))
    return isinstance(entries, list) and any(map(_is_entry, entries))


PROFILE = Profile(
    name="sharegpt",
    hosts_agents=True,
    readers=(Reader(name="sharegpt", recognises=_recognises, read=_read, marks=rb'"from"\s*:\s*"(human|gpt)"'),),
)
