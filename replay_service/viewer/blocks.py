"""Each message and each part of a reply as a *block*: a heading and a text."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, assert_never

import msgspec

from replay_service import jsontext
from replay_service.agents.profile import FAILED, SUCCEEDED, Profile, ToolStatus
from replay_service.dialects import wire as stored
from replay_service.trajectory import Message, Opaque, Part, Reasoning, Text, Tool, ToolCall, Turn, Wire

BlockKind = Literal["system", "user", "assistant", "reasoning", "call", "result", "data", "error"]


class Block(NamedTuple):
    kind: BlockKind
    heading: str
    text: str
    note: str = ""
    status: ToolStatus | None = None


def of_message(message: Message, tool_names: Mapping[str, str], profile: Profile) -> Block:
    """`tool_names` are by the id of the call."""
    lines = [message.text] if message.text else []
    lines += [f"[call {call.name}] {call.arguments}" for call in message.calls]
    lines += [f"[{attached.kind}] {attached.content}" for attached in message.attachments]
    text, count = "\n".join(lines), len(message.attachments)
    note = f"{count} attachment{'s' * (count > 1)}" if count else ""
    if message.role != "tool":
        heading = "earlier reply" if message.role == "assistant" else message.role
        return Block(kind=message.role, heading=heading, text=text, note=note)
    tool = tool_names.get(message.call_id or "", "")
    status = profile.status_of(message, tool.lower())
    if status is None and message.exit_code is not None:
        status = ToolStatus.of_exit(message.exit_code)
    if status is None and message.is_error is not None:
        status = FAILED if message.is_error else SUCCEEDED
    return Block(kind="result", heading="result", text=text, note=_joined(tool, note), status=status)


def of_part(part: Part) -> Block:
    if isinstance(part, Text):
        return Block(kind="assistant", heading="refusal" if part.refusal else "reply", text=part.text)
    if isinstance(part, Reasoning):
        note = "redacted" if part.redacted else "encrypted" if part.signature and not part.text else ""
        return Block(kind="reasoning", heading="reasoning", text=part.text, note=note)
    if isinstance(part, ToolCall):
        name = f"{part.namespace}.{part.name}" if part.namespace else part.name
        return Block(kind="call", heading="call", text=_arguments_of(part), note=name)
    if isinstance(part, Opaque):
        note = _joined(str(part.item.get("type") or ""), part.api)
        return Block(kind="data", heading="item", text=_indented(part.item), note=note)
    assert_never(part)


def of_tools(tools: tuple[Tool, ...]) -> Block:
    names = ", ".join(str(tool.get("name") or tool.get("type")) for tool in tools)
    return Block(kind="data", heading="tools", text=_indented(tools), note=names or "none")


def of_unread(wire: Wire) -> Block:
    """An error, or the reply of another route."""
    note = _joined(f"HTTP {wire.status}", wire.content_type or "")
    if wire.base64 is not None:
        text, note = wire.base64, _joined(note, "in base64")
    elif wire.events is not None:
        text = "\n".join(jsontext.dumps(event.data).decode() for event in stored.events_in(wire))
    else:
        text = _indented(stored.body_in(wire)) if wire.text is None else wire.text
    failed = wire.status >= 400
    return Block(kind="error" if failed else "data", heading="error" if failed else "response", text=text, note=note)


def of_whole_turn(turn: Turn) -> Block:
    """With what no other block has: ids, signatures, the request's options and the provider's own events."""
    return Block(kind="data", heading="all fields", text=_indented(turn))


def _arguments_of(call: ToolCall) -> str:
    """A line for each argument, so that a command or a file reads as it was written."""
    with suppress(ValueError):
        if not call.freeform and isinstance(arguments := jsontext.loads(call.arguments), dict) and arguments:
            texts = {name: v if isinstance(v, str) else jsontext.dumps(v).decode() for name, v in arguments.items()}
            return "\n".join(name + (":\n" if "\n" in text else ": ") + text for name, text in texts.items())
    return call.arguments


def _indented(value: Any) -> str:
    data = jsontext.dumps_struct(value)
    with suppress(ValueError, RecursionError):  # lone surrogates stay on one line
        data = msgspec.json.format(data)
    return data.decode()


def _joined(*notes: str) -> str:
    return " · ".join(filter(None, notes))
