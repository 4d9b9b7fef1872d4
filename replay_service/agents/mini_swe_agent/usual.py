"""A quick way through the logs that most runs write: Chat Completions, with nothing but text, reasoning and calls.

Most of such a file is copies and settings, which the decoder skips. A file with any other field in a message does not
fit these types, and `log.py` reads it. Both give the same trajectory.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from replay_service.agents.common.plain import Filled, PlainChatMessage
from replay_service.agents.common.values import id_of, timing_of
from replay_service.trajectory import Message, Trajectory, Turn, Usage

NAME = "mini-swe-agent"

_Tokens = Annotated[int, Meta(ge=0, lt=1 << 62)]
_Moment = Annotated[float, Meta(gt=0, lt=1e11)]


class _Said(PlainChatMessage, forbid_unknown_fields=True, gc=False):
    provider_specific_fields: Raw = Raw()


class _Choice(Struct, gc=False):
    message: _Said
    finish_reason: Literal["stop", "tool_calls", "length"]


class _TokenDetails(Struct, gc=False):
    cached_tokens: _Tokens | None = None
    cache_write_tokens: _Tokens | None = None
    reasoning_tokens: _Tokens | None = None


class _TokenCounts(Struct, gc=False):
    prompt_tokens: _Tokens
    completion_tokens: _Tokens
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None
    prompt_cache_hit_tokens: _Tokens | None = None
    cache_creation_input_tokens: _Tokens | None = None

    def usage(self) -> Usage:
        prompt, completion = self.prompt_tokens_details or _NO_DETAILS, self.completion_tokens_details or _NO_DETAILS
        return Usage(
            self.prompt_tokens,
            self.completion_tokens,
            prompt.cached_tokens or self.prompt_cache_hit_tokens or 0,
            prompt.cache_write_tokens or self.cache_creation_input_tokens or 0,
            completion.reasoning_tokens or 0,
        )


_NO_DETAILS = _TokenDetails()


class _Completion(Struct, gc=False):
    model: Filled
    choices: tuple[_Choice]
    usage: _TokenCounts
    error: None = None
    output: None = None


class _Extra(Struct, frozen=True, gc=False):
    timestamp: _Moment | None = None
    returncode: int | None = None
    response: _Completion | None = None


class _LoggedMessage(_Said, forbid_unknown_fields=True, gc=False):
    extra: _Extra = _Extra()


class UsualLog(Struct, gc=False):
    messages: list[_LoggedMessage]
    trajectory_format: Literal["mini-swe-agent-1.1"]
    instance_id: Any = None

    def trajectory(self) -> Trajectory | None:
        """None where the log holds something unusual after all, such as a reply that the agent refused."""
        turns: list[Turn] = []
        inputs: list[Message] = []
        model, started, has_calls = None, None, False
        for logged in self.messages:
            role, text, extra = logged.role, logged.content, logged.extra
            if role == "assistant":
                if not extra.response or not (turn := _turn_of(logged, extra.response, inputs, started)):
                    return None
                turns.append(turn)
                inputs, model, has_calls = [], model or extra.response.model, has_calls or bool(logged.tool_calls)
            elif extra.response or text is None or not logged.is_whole_input:
                return None
            elif role != "exit":
                if extra.returncode is None and text.startswith("<returncode>"):
                    return None
                inputs.append(Message(role, text, (), logged.tool_call_id, None, extra.returncode))
            started = extra.timestamp
        if not turns:
            return None
        if not has_calls:  # text mode
            turns[0] = replace(turns[0], tools=())
        return Trajectory(tuple(turns), id_of(self.instance_id), model=model, agent=NAME, trailing=tuple(inputs))


def _turn_of(
    logged: _LoggedMessage, response: _Completion, inputs: list[Message], started: float | None
) -> Turn | None:
    sent, finish_reason = response.choices[0].message, response.choices[0].finish_reason
    text, reasoning, calls = logged.content, logged.reasoning_content, logged.tool_calls
    if sent.content != text or sent.reasoning_content != reasoning or sent.tool_calls != calls:
        return None
    if finish_reason != "length":
        finish_reason = "tool_calls" if calls else "stop"
    timing = timing_of(started, ended=logged.extra.timestamp)
    return Turn(logged.parts(logged.calls()), finish_reason, response.usage.usage(), tuple(inputs), timing=timing)
