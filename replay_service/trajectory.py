"""What a recording is made of. The field names are also those of our file format.

A sweep's folder holds a hash of its recordings in this form, so new fields come last, and have a default.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from replay_service import jsontext

Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0, le=1e11)]
Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "tool_calls", "length", "content_filter", "pause"]  # pause: the client is to ask again
Tool = dict[str, Any]  # "name", "description", "parameters", and any other field of its definition
Fields = dict[str, str]  # those of a history item that we have no name for: each as JSON, or a hash of a long one
Native = dict[str, dict[str, Any]]  # by API, the fields that came beside those that we have names for
JsonPath = tuple[str | int, ...]
RetryHeader = Literal["retry-after", "retry-after-ms", "x-should-retry"]

OTHER_API = "other"  # stands for the API of a call on a route that we do not know
# Of an item, but no part of what it says. A message's `fields` have the others.
IDS = ("id", "call_id", "tool_call_id", "tool_use_id")
BOOKKEEPING = ("status", "cache_control", "internal_chat_message_metadata_passthrough")


class _Value(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    pass


class Text(_Value, frozen=True, tag="text"):
    text: str
    refusal: bool = False
    native: Native | None = None


class Reasoning(_Value, frozen=True, tag="reasoning"):
    text: str
    signature: str | None = None  # Anthropic's signature or redacted data, or OpenAI's encrypted content
    redacted: bool = False
    native: Native | None = None


class ToolCall(_Value, frozen=True, tag="tool_call"):
    id: str
    name: str
    arguments: str
    freeform: bool = False  # a Responses custom tool call: `arguments` is free text
    namespace: str | None = None
    native: Native | None = None


class Opaque(_Value, frozen=True, tag="opaque"):
    """An item or block that we have no type for. Over its own API it goes out as it came."""

    api: str
    item: dict[str, Any]
    optional: bool = False  # the client need not act on it, so another API can leave it out


Part = Text | Reasoning | ToolCall | Opaque


class Attachment(_Value, frozen=True):
    """An image, a file or an opaque item in a history."""

    kind: str
    content: str  # as JSON, with a hash in place of binary data

    @classmethod
    def of(cls, item: Mapping[str, Any]) -> "Attachment":
        fields = {name: value for name, value in item.items() if name != "type" and value is not None}
        essential = {name: value for name, value in fields.items() if name not in ("id", *BOOKKEEPING)} or fields
        return cls(str(item.get("type") or min(essential, default="")), jsontext.abridged(essential))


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
    events: tuple[Count, ...] = ()  # for each event of `Turn.wire`, the milliseconds since the one before


class Message(_Value, frozen=True, tag="message"):
    role: Role
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    is_error: bool | None = None
    exit_code: int | None = None
    attachments: tuple[Attachment, ...] = ()
    fields: Fields = {}

    def __hash__(self) -> int:
        return hash((self.role, self.text, self.call_id))


class Kept(_Value, frozen=True, tag="kept"):
    """Messages `start` to `stop` of the history as the previous main turn left it."""

    start: Count
    stop: Count


class Ask(_Value, frozen=True):
    """What a request held beside its history and its tools. Only the proxy sees it."""

    api: str
    model: str | None = None
    options: dict[str, Any] = {}  # every other field that asks something of the model
    stream: bool = False
    include_usage: bool = False
    choices: int = 1
    # Only in a turn from version 2: what that did not keep, and its hash of the output format and the tools' settings.
    lacks: tuple[str, ...] = ()
    shape: str | None = None


class Column(_Value, frozen=True):
    path: JsonPath
    values: tuple[Any, ...]


class EventRun(_Value, frozen=True):
    """Events that differ in only a few places: the first, and what each of the others has there."""

    data: Any = None  # a JSON object, the text of anything else, or None for a comment
    head: str | None = None  # the lines before the data, if they are not `event:` and the data's `type`
    then: tuple[Column, ...] = ()


class Wire(_Value, frozen=True):
    """The provider's own reply. It has one of `body`, `events`, `text` and `base64`."""

    api: str
    status: int = 200
    content_type: str | None = None  # of `text` and `base64`
    body: dict[str, Any] | None = None
    events: tuple[EventRun, ...] | None = None
    text: str | None = None
    base64: str | None = None
    envelope: dict[str, Any] = {}  # fields that each event repeats. The events hold null in their place
    envelope_key: str | None = None  # under which the events have them, if not at the top
    inherited: tuple[str, ...] = ()  # in a file: fields of the envelope that are as in the turn before
    check: str | None = None  # in a file: shows that neither this nor the parts were edited
    headers: dict[RetryHeader, Annotated[str, Meta(pattern=r"\A[ -~]*\Z")]] = {}  # of an error: SDKs retry by them

    @property
    def is_error(self) -> bool:
        """By its status, or by an error in its body or among its events."""
        runs = self.events or ()
        values = [self.envelope, self.body, self.text, *(run.data for run in runs)]
        if self.api == OTHER_API:  # a stored object, such as a job, may tell of an error of its own
            values = [each for each in values if not (isinstance(each, dict) and "id" in each) or "choices" in each]
        for column in (column for run in runs for column in run.then):  # all that is stored of a run's later events
            if column.path[-1] in ("error", "finish_reason", "object"):
                values += [{column.path[-1]: value} for value in column.values]
        is_headed = any(reports_error(None, run.head) for run in runs)
        return self.status >= 400 or is_headed or any(map(reports_error, values))


def reports_error(data: Any, head: str | None = None) -> bool:
    """Whether a body or an event is an error, in any of the ways in which servers spell one."""
    if head and any(line.startswith(("error:", "event:error")) for line in head.replace(" ", "").split("\n")):
        return True
    if isinstance(data, str) and data.startswith("{"):  # not strict JSON, as with NaN
        with suppress(ValueError, RecursionError):
            data = jsontext.loads(data)
    if not isinstance(data, dict):
        return False
    choices = data.get("choices")
    return bool(
        data.get("error")
        or data.get("type") in ("error", "response.failed")
        or data.get("object") == "error"
        or data.get("finish_reason") == "error"
        or (data.get("object") == "response" and data.get("status") == "failed")
        or reports_error(data.get("response") if "type" in data else None)
        or (isinstance(choices, list) and choices and reports_error(choices[0]))
    )


class Turn(_Value, frozen=True):
    """One model call: what was new in its request, and the reply."""

    parts: tuple[Part, ...]
    finish_reason: FinishReason = "stop"
    usage: Usage | None = None
    inputs: tuple[Message | Kept, ...] = ()  # added to the history; with `rewrites`, the whole request
    rewrites: bool = False
    side: bool = False  # a title, a summary, an error or another route: later turns do not build on it
    rebuilt: bool = False  # the log does not hold this reply verbatim
    timing: Timing | None = None
    tools: tuple[Tool, ...] | None = None  # None: as in the previous main turn, or unknown
    response_id: str | None = None  # the upstream's, where a later request may name it
    native: Native | None = None
    ask: Ask | None = None
    wire: Wire | None = None  # if there is one, the fields above are a view of it
    unread: bool = False  # `wire` holds no reply that we can read: an error, or that of another route
    fields: dict[int, Fields] = {}  # by position, for earlier messages that this request sent with other `fields`
    in_teardown: bool = False  # a test's fixture made this call, after the test's function had returned

    @property
    def is_error(self) -> bool:
        """Whether the provider answered with an error, which `wire` holds."""
        return self.unread and self.wire is not None and self.wire.is_error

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
        text, calls, attachments = "", [], []
        for part in self.parts:
            if isinstance(part, Text):
                text += part.text
            elif isinstance(part, ToolCall):
                bare = part.native and ToolCall(part.id, part.name, part.arguments, part.freeform, part.namespace)
                calls.append(bare or part)
            elif isinstance(part, Opaque):
                attachments.append(Attachment.of(part.item))
        return Message("assistant", text, tuple(calls), attachments=tuple(attachments))

    def request(self, history: Sequence[Message]) -> list[Message]:
        """The whole request, given the history as the previous main turn left it."""
        messages = [] if self.rewrites else list(history)
        for entry in self.inputs:
            if isinstance(entry, Kept):
                messages += history[entry.start : entry.stop]
            else:
                messages.append(entry)
        for position, fields in self.fields.items():
            messages[position] = replace(messages[position], fields=fields)
        return messages


class Trajectory(_Value, frozen=True):
    """One run of one agent on one task."""

    turns: tuple[Turn, ...]
    instance_id: str | None = None
    key: str | None = None  # stands in for the prompts where the log has none: an id, or "sha1:..."
    model: str | None = None
    agent: str | None = None  # the name of its profile
    reward: float | None = None
    session: str | None = None
    parent_session: str | None = None  # set on a sub-agent's run
    trailing: tuple[Message, ...] = ()  # what followed the last reply
    source: str | None = None  # the file that it was first read from
    attempt: Count | None = None  # the number that the recorder was given
    scope: str | None = None  # equal for runs that the recorder got under one session header and run label
    cut_short: bool = False  # its harness stopped the agent, which had not finished
    lacks: tuple[str, ...] = ()  # as `Profile.log_lacks`, where this log holds less than its agent's own
    rewards: dict[str, float] = {}  # by name, where `reward` alone does not say it all
    task_set: str | None = None  # within which its instance id names one task, whatever the prompts are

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

    def first_request(self) -> list[Message]:
        """That of the first main turn, if there is one."""
        return next((turn for turn in self.turns if not turn.side), self.turns[0]).request(())


def opening_of(messages: Sequence[Message]) -> Sequence[Message]:
    """The messages before the first reply."""
    return messages[: next((n for n, message in enumerate(messages) if message.role == "assistant"), None)]


def tail_of(messages: Sequence[Message]) -> Sequence[Message]:
    """The messages after the last reply."""
    return messages[next((n for n in range(len(messages), 0, -1) if messages[n - 1].role == "assistant"), 0) :]
