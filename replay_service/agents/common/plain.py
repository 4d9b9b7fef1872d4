"""Chat messages with only text, reasoning and whole function calls. Most are so, and types read them far quicker."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from replay_service.trajectory import Part, Reasoning, Text, ToolCall

Filled = Annotated[str, Meta(min_length=1)]


class PlainFunction(Struct, forbid_unknown_fields=True, gc=False):
    name: str
    arguments: str


class PlainCall(Struct, forbid_unknown_fields=True, gc=False):
    id: Filled
    function: PlainFunction
    type: Literal["function"] = "function"
    index: int | None = None


class PlainChatMessage(Struct, forbid_unknown_fields=True, gc=False):
    """A message with any other field does not fit, so nothing is dropped."""

    role: Literal["system", "user", "assistant", "tool", "exit"]  # mini-swe-agent ends its log with the last
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PlainCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    refusal: None = None
    annotations: tuple[()] | None = None

    @property
    def is_whole_input(self) -> bool:
        """Whether it has its text, and a call's id if and only if it is a tool's result."""
        has_right_id = bool(self.tool_call_id) if self.role == "tool" else self.tool_call_id is None
        return has_right_id and self.content is not None

    def calls(self) -> tuple[ToolCall, ...]:
        return tuple([ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()])

    def parts(self, calls: tuple[ToolCall, ...]) -> tuple[Part, ...]:
        parts: tuple[Part, ...] = (Text(self.content), *calls) if self.content else calls
        return (Reasoning(self.reasoning_content), *parts) if self.reasoning_content else parts
