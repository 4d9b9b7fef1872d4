"""How agents change a reply when they send it back, and what they hand on from it."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.agents import ANY_AGENT
from replay_service.identity import identity
from replay_service.library.task import fingerprint
from replay_service.trajectory import Message, ToolCall, Turn

_DELEGATING_TOOL = re.compile(r"agent|task|delegate", re.IGNORECASE)


def is_sent_back_as(sent: Message, recorded: Message) -> bool:
    """Whether `sent` can be what an agent made of `recorded`. A log holds a reply, but not how it was sent back."""
    if fingerprint(sent) != fingerprint(recorded):
        return False
    if sent.text.strip().replace(recorded.text.strip(), ""):  # after a cut stream, an agent may send the text twice
        return False
    return all(map(_same_arguments, sent.calls, recorded.calls))


def is_start_of(sent: Message, recorded: Message) -> bool:
    """Whether `sent` is what an agent kept of `recorded` when its stream was cut."""
    ids = [call.id for call in sent.calls]
    return recorded.text.strip().startswith(sent.text.strip()) and ids == [c.id for c in recorded.calls[: len(ids)]]


def has_cut_start_before_it(sent: Message, recorded: Message) -> bool:
    """Where an API joins replies that follow one another, what was kept of a cut one stands before the whole."""
    start = sent.text.removesuffix(recorded.text)
    has_same_calls = identity(replace(sent, text="")) == identity(replace(recorded, text=""))
    return has_same_calls and start != sent.text and recorded.text.startswith(start.replace(recorded.text, ""))


def delegated_prompts(turns: Iterable[Turn]) -> Iterator[str]:
    """The texts that these turns may have handed to sub-agents."""
    for call in [part for turn in turns for part in turn.parts if isinstance(part, ToolCall)]:
        if _DELEGATING_TOOL.search(call.name) and isinstance(arguments := _parsed(call), dict):
            yield from ANY_AGENT.prompts_in(
                Message("user", value) for value in arguments.values() if isinstance(value, str)
            )


def _same_arguments(sent: ToolCall, recorded: ToolCall) -> bool:
    if sent.arguments == recorded.arguments:
        return True
    ours, theirs = _parsed(sent), _parsed(recorded)
    if isinstance(ours, dict) and isinstance(theirs, dict):  # agents add defaults
        return all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())
    return not isinstance(theirs, dict)  # agents mend or drop arguments that are not JSON


def _parsed(call: ToolCall) -> Any:
    try:
        return {"input": call.arguments} if call.freeform else jsontext.loads(call.arguments)
    except ValueError:
        return None
