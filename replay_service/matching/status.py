"""Whether each tool call succeeded, in the recording and now."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from msgspec import Struct

from replay_service.agents import ANY_AGENT
from replay_service.agents.profile import (
    FAILED,
    SUCCEEDED,
    Profile,
    ToolStatus,
)
from replay_service.trajectory import Message, ToolCall

OUTPUT = "the command's output"  # where a user message carries it
_EXIT_0 = ToolStatus.of_exit(0)


class Played(Message, frozen=True):
    """A result that the player brought. Its statuses are known, and need not be read from its text."""

    statuses: tuple[ToolStatus | None, ToolStatus | None] = (None, None)  # then and now


class ToolResult(Struct, frozen=True):
    """One tool result, then and now. A status of None is unknown."""

    call: ToolCall | None  # None where the command sits in the reply's text
    recorded: Message
    observed: Message
    recorded_status: ToolStatus | None
    observed_status: ToolStatus | None
    reply_text: str = ""
    where: str = ""

    @property
    def diverged(self) -> bool:
        then, now = self.recorded_status, self.observed_status
        if then is None or now is None or then == now:
            return False
        flags = self.recorded.is_error, self.observed.is_error
        if self.recorded.text == self.observed.text and (None in flags or flags[0] == flags[1]):
            return False
        return then.ok != now.ok or None not in (then.code, now.code)


def paired(
    recorded_reply: Message | None, recorded: Sequence[Message], reply: Message | None, observed: Sequence[Message]
) -> Iterator[tuple[ToolCall | None, Message | None, Message | None, str]]:
    """Each call with its result then and now, whatever order the results came in, and its place in words."""
    then = [message for message in recorded if message.role == "tool"]
    now = [message for message in observed if message.role == "tool"]
    calls_then, calls_now = recorded_reply.calls if recorded_reply else (), reply.calls if reply else ()
    sent_calls = calls_now if len(calls_now) == len(calls_then) else calls_then
    for number, (call, sent) in enumerate(zip(calls_then, sent_calls, strict=True), 1):
        where = f"the result of {call.name}{f' (call {number})' if len(calls_then) > 1 else ''}"
        yield call, _take_result(then, call.id), _take_result(now, sent.id), where
    for number, (before, after) in enumerate(zip_longest(then, now), 1):
        yield None, before, after, f"result {number} that answers no call"


def compare(
    recorded_reply: Message,
    recorded: Sequence[Message],
    reply: Message,
    observed: Sequence[Message],
    agent: Profile,
    caller: Profile = ANY_AGENT,
) -> list[ToolResult]:
    """The results that follow a reply, or for a text-mode agent the user messages that carry the output.

    `agent` made the recording, and `caller` sent the request.
    """
    pairs = list(paired(recorded_reply, recorded, reply, observed))
    if not pairs:
        then, now = (next((m for m in tail if m.role == "user"), None) for tail in (recorded, observed))
        pairs = [(None, then, now, OUTPUT)]
    return [
        ToolResult(call, then, now, *_statuses(call, then, now, agent, caller), recorded_reply.text, where)
        for call, then, now, where in pairs
        if then and now
    ]


def _take_result(messages: list[Message], call_id: str) -> Message | None:
    for index, message in enumerate(messages):
        if (message.call_id or "") == call_id:
            return messages.pop(index)
    return None


def _statuses(
    call: ToolCall | None, recorded: Message, observed: Message, agent: Profile, caller: Profile
) -> tuple[ToolStatus | None, ToolStatus | None]:
    if isinstance(observed, Played):
        return observed.statuses
    tool = call.name.lower() if call else ""
    then = agent.status_of(recorded, tool)
    is_alike = observed is recorded and caller in (agent, ANY_AGENT)
    now = then if is_alike else _observed_status(recorded, observed, tool, agent, caller)
    if then and now:
        return then, now
    # Some agents say only when a call failed. Silence then means success, but only if
    # the recorded failure is one that would have shown in a request.
    visible = then is not None or not recorded.text
    if then is None and recorded.exit_code is not None:
        then = ToolStatus.of_exit(recorded.exit_code)
    if then is None and recorded.is_error is not None:
        then = FAILED if recorded.is_error else SUCCEEDED
    if now is None and observed.is_error is not None:
        if observed.is_error or visible or recorded.is_error is not None:
            now = FAILED if observed.is_error else SUCCEEDED
    elif success := agent.silent_success.get(tool):
        then = then or (success if recorded.text else None)
        now = now or (success if visible or (then and then.ok) else None)
    elif agent.ends_in_failure(recorded):
        now = now or _EXIT_0
    elif then is None and recorded.text and agent.ends_in_failure(observed):
        then = _EXIT_0
    return then, now


def _observed_status(
    recorded: Message, observed: Message, tool: str, agent: Profile, caller: Profile
) -> ToolStatus | None:
    """An unknown caller is taken for the recorded agent, unless its result is in another agent's form."""
    if caller is not ANY_AGENT or agent is ANY_AGENT:
        return caller.status_of(observed, tool)
    status = agent.status_of(observed, tool)
    if status or (recorded.is_error is not None and observed.is_error is not None):
        return status
    # A pattern that also fits the recorded output is the command's own text.
    is_own_text = ANY_AGENT.status_of(recorded, tool) != agent.status_of(recorded, tool)
    return None if is_own_text else ANY_AGENT.status_of(observed, tool)
