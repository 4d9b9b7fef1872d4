"""What a recording and a request are made of. The field names are also those of our file format."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0, le=1e11)]
Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "tool_calls", "length", "content_filter"]
Tool = dict[str, Any]  # {"name", "description", "parameters"}


class _Value(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    pass


class Text(_Value, frozen=True, tag="text"):
    text: str


class Reasoning(_Value, frozen=True, tag="reasoning"):
    text: str
    signature: str | None = None  # Anthropic's signature or redacted data, or OpenAI's encrypted content
    redacted: bool = False


class ToolCall(_Value, frozen=True, tag="tool_call"):
    id: str
    name: str
    arguments: str
    freeform: bool = False  # a Responses custom tool call: `arguments` is free text
    namespace: str | None = None


Part = Text | Reasoning | ToolCall


class Usage(_Value, frozen=True):
    prompt_tokens: Count = 0  # cache reads and writes included
    completion_tokens: Count = 0  # reasoning included
    cached_tokens: Count = 0
    cache_write_tokens: Count = 0
    reasoning_tokens: Count = 0


class Timing(_Value, frozen=True):
    started: Seconds | None = None  # Unix time of the request
    first_token: Seconds | None = None
    duration: Seconds | None = None  # from the request to the last token


class Message(_Value, frozen=True, tag="message"):
    role: Role
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    is_error: bool | None = None
    exit_code: int | None = None


class Kept(_Value, frozen=True, tag="kept"):
    """Messages `start` to `stop` of the history as the previous main turn left it."""

    start: Count
    stop: Count


class Turn(_Value, frozen=True):
    """One model call: what was new in its request, and the reply."""

    parts: tuple[Part, ...]
    finish_reason: FinishReason = "stop"
    usage: Usage | None = None
    inputs: tuple[Message | Kept, ...] = ()  # added to the history; with `rewrites`, the whole request
    rewrites: bool = False
    side: bool = False  # a title or a summary: later turns do not build on it
    rebuilt: bool = False  # the log does not hold this reply verbatim
    timing: Timing | None = None
    tools: tuple[Tool, ...] | None = None  # None: as in the previous main turn, or unknown
    response_id: str | None = None  # the upstream's, where a later request may name it

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Text)])

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Reasoning)])

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple([part for part in self.parts if isinstance(part, ToolCall)])

    def as_message(self) -> Message:
        return Message("assistant", self.text, self.calls)

    def request(self, history: Sequence[Message]) -> list[Message]:
        """The whole request, given the history as the previous main turn left it."""
        messages = [] if self.rewrites else list(history)
        for entry in self.inputs:
            if isinstance(entry, Kept):
                messages += history[entry.start : entry.stop]
            else:
                messages.append(entry)
        return messages


def fingerprint(reply: Message | Turn | None) -> Hashable:
    """What every agent sends back unchanged: the calls' ids and names, else the text."""
    if reply is None:
        return None
    return tuple([(call.id, call.name) for call in reply.calls]) or reply.text.strip()


class Trajectory(_Value, frozen=True):
    """One run of one agent on one task."""

    turns: tuple[Turn, ...]
    instance_id: str | None = None
    key: str | None = None  # stands in for the prompts where the log has none: an id, or "sha1:..."
    model: str | None = None
    agent: str | None = None  # tells how tool results show their status: "pi", "codex", "claude-code", ...
    reward: float | None = None
    session: str | None = None
    parent_session: str | None = None  # set on a sub-agent's run
    trailing: tuple[Message, ...] = ()  # what followed the last reply
    source: str | None = None  # the file that it was first read from

    @property
    def linear(self) -> bool:
        """Whether each main call extends the one before, reply included."""
        main = [turn for turn in self.turns if not turn.side]
        return not any(turn.rewrites for turn in main[1:])

    def requests(self) -> Iterator[tuple[Turn, list[Message]]]:
        """Each turn with the whole history that it answered."""
        history: list[Message] = []
        for turn in self.turns:
            request = turn.request(history)
            yield turn, request
            if not turn.side:
                history = [*request, turn.as_message()]


class Conversation(Struct, frozen=True):
    """A request's history. Matching mostly needs only its two ends, so the middle is built on demand."""

    opening: Sequence[Message]  # before the first assistant turn; once there is one, only its user messages count
    assistant_turns: int
    last_reply: Message | None
    tail: Sequence[Message]  # after the last assistant turn; the opening if there is none
    messages: Callable[[], Sequence[Message]]
    has_tools: bool | None = None
    declared_side: bool = False  # the agent itself says that this is no main call
    continues: str | None = None  # the id of the reply that holds the earlier history

    @classmethod
    def of(
        cls,
        messages: Sequence[Message],
        has_tools: bool | None = None,
        declared_side: bool = False,
        continues: str | None = None,
    ) -> Self:
        replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
        if not replies:
            return cls(messages, 0, None, messages, lambda: messages, has_tools, declared_side, continues)
        opening, last, tail = messages[: replies[0]], messages[replies[-1]], messages[replies[-1] + 1 :]
        return cls(opening, len(replies), last, tail, lambda: messages, has_tools, declared_side, continues)
