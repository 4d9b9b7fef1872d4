"""Stores each request as its difference from the history before it."""

from collections.abc import Sequence

from msgspec.structs import replace

from replay_service.identity import History
from replay_service.trajectory import FinishReason, Kept, Message, ToolCall, Turn


def with_request(turn: Turn, request: History, history: History) -> Turn:
    """`turn` as the answer to `request`. Of `history`, the one before it, no message is read."""
    identities, known = request.identities, len(history.roles)
    inputs: list[Message | Kept] = []
    kept = dict(enumerate(range(known)))  # from a position in the request to that in the history
    if rewrites := identities[:known] != history.identities:
        positions = {value: position for position, value in reversed(list(enumerate(history.identities)))}
        kept.clear()
        for number, value in enumerate(identities):
            run = inputs[-1] if inputs else None
            if isinstance(run, Kept) and run.stop < known and history.identities[run.stop] == value:
                inputs[-1], kept[number] = Kept(run.start, run.stop + 1), run.stop
            elif value in positions:
                kept[number] = positions[value]
                inputs.append(Kept(positions[value], positions[value] + 1))
            else:
                inputs.append(request.message(number))
    else:
        inputs += request.messages(range(known, len(identities)))
    fields = {
        new: request.message(new).fields for new, old in kept.items() if request.fields[new] != history.fields[old]
    }
    return replace(turn, inputs=tuple(inputs), rewrites=rewrites, fields=fields)


class Transcript:
    """Turns a log's messages and replies, in the order that the agent saw them, into a trajectory's turns."""

    def __init__(self) -> None:
        self.messages: list[Message] = []  # the agent's history now; assign to it where the agent rewrote it
        self._turns: list[Turn] = []
        self._before: list[Message] = []

    @property
    def turns(self) -> tuple[Turn, ...]:
        return tuple(self._turns)

    @property
    def trailing(self) -> tuple[Message, ...]:
        """What was added after the last reply."""
        known = len(self._before)
        return tuple(self.messages[known:]) if self.messages[:known] == self._before else ()

    def add(self, *messages: Message) -> None:
        self.messages += messages

    def reply(self, turn: Turn, *, kept: bool = True) -> Turn:
        """Add a main turn, and return it as stored. `kept=False`: the agent threw this reply away."""
        turn = self._append(turn, self.messages)
        self._before = [*self.messages, turn.as_message()]
        if kept:
            self.messages = list(self._before)
        return turn

    def side_call(self, turn: Turn, request: Sequence[Message]) -> None:
        """Add a title or summary call. Where the log lacks its prompt, `request` is just the history."""
        self._append(replace(turn, side=True), request)

    def _append(self, turn: Turn, request: Sequence[Message]) -> Turn:
        turn = completed(turn, len(self._turns))
        known = len(self._before)
        if list(request[:known]) == self._before:
            turn = replace(turn, inputs=tuple(request[known:]))
        else:
            turn = with_request(turn, History.of(request), History.of(self._before))
        self._turns.append(turn)
        return turn


def made_up_call_id(turn: int, position: int) -> str:
    return f"call_{turn}_{position}"


def completed(turn: Turn, number: int) -> Turn:
    """`turn` with what clients need and a log may lack: call ids, and a finish reason that fits its calls."""
    parts = tuple(
        replace(part, id=made_up_call_id(number, position)) if isinstance(part, ToolCall) and not part.id else part
        for position, part in enumerate(turn.parts)
    )
    finish_reason: FinishReason = "tool_calls" if turn.finish_reason == "stop" and turn.calls else turn.finish_reason
    return replace(turn, parts=parts, finish_reason=finish_reason)
