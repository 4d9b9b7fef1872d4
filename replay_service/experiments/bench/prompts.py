"""How many tokens a request's prompt has, and how many of them the request before it had too."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from msgspec import Struct

from replay_service.dialects.base import Piece, Split
from replay_service.pacing.pieces import load_tokenizer, pretrained

Body = Mapping[str, Any]  # a Chat Completions request


class PromptCount(Struct, frozen=True):
    tokens: int
    shared: int  # at its start, with the prompt before
    with_template: bool


@dataclass(frozen=True)
class PromptCounter:
    split: Split
    template: Callable[..., Any] | None = None  # a tokenizer's `apply_chat_template`

    @classmethod
    def load(cls, name: str, trust_remote_code: bool) -> "PromptCounter":
        split, tokenizer = load_tokenizer(name, trust_remote_code), pretrained(name, trust_remote_code)
        return cls(split, tokenizer.apply_chat_template if tokenizer.chat_template else None)

    def counts(self, bodies: Iterable[Body]) -> Iterator[PromptCount]:
        """Each prompt is tokenized only from the line where it leaves the one before."""
        before, tokens = "", 0
        for body in bodies:
            templated = self._templated(body)
            prompt = templated or _without_template(body)
            line = before.rfind("\n", 0, _common_length(before, prompt)) + 1
            old, new = self.split(before[line:]), self.split(prompt[line:])
            both = (piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False)))
            untouched = tokens - _tokens_in(old)
            before, tokens = prompt, untouched + _tokens_in(new)
            yield PromptCount(tokens=tokens, shared=untouched + _tokens_in(both), with_template=bool(templated))

    def _templated(self, body: Body) -> str | None:
        if self.template:
            messages = [_for_template(message) for message in body["messages"]]
            with suppress(Exception):  # a template is a program, and may refuse a history in any way
                return str(self.template(messages, tools=body.get("tools"), add_generation_prompt=True, tokenize=False))
        return None


def _for_template(message: Body) -> Body:
    """Templates expect text that is not null, and parsed arguments."""
    calls = [{**call, "function": _parsed(call["function"])} for call in message.get("tool_calls", ())]
    return {**message, "content": message["content"] or "", **({"tool_calls": calls} if calls else {})}


def _parsed(function: Body) -> Body:
    try:
        return {**function, "arguments": json.loads(function["arguments"])}
    except ValueError:
        return function


def _without_template(body: Body) -> str:
    texts = [json.dumps(tool["function"]) for tool in body.get("tools", ())]
    for message in body["messages"]:
        texts.append(message["content"] or "")
        texts += [call["function"]["name"] + call["function"]["arguments"] for call in message.get("tool_calls", ())]
    return "".join(f"{text}\n" for text in texts)


def _common_length(first: str, second: str) -> int:
    return bisect_left(range(len(first)), True, key=lambda last: not second.startswith(first[: last + 1]))


def _tokens_in(pieces: Iterable[Piece]) -> int:
    return sum(count for _, count in pieces)
