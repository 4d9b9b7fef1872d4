"""Takes secrets out of parsed JSON, by what each string is: text, JSON again, or a part of the protocol."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from replay_service import jsontext
from replay_service.secrets import REDACTED, Secrets, Span

# A user's pattern leaves these alone: a call or a reply would break without them.
_PROTOCOL_FIELDS = frozenset(
    {"type", "object", "role", "model", "status", "finish_reason", "finishReason", "stop_reason", "api", "kind"}
    | {"id", "call_id", "tool_call_id", "tool_use_id", "item_id", "previous_response_id", "responseId"}
    | {"signature", "thoughtSignature", "encrypted_content", "obfuscation"}
)
_DATA_FIELDS = ("input", "args", "arguments", "functionResponse")  # in an object under these, no name is the protocol's
_JSON_FIELDS = ("arguments", "partial_json")
_JSON_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"', re.DOTALL)
_JSON_CHARACTER = re.compile(r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.|.", re.DOTALL)


class TextSlot(NamedTuple):
    """Where a string stands."""

    name: str = ""
    in_data: bool = False
    is_json: bool = False

    def inner(self, holder: dict[str, Any], name: str) -> "TextSlot":
        in_data = self.in_data or self.name in _DATA_FIELDS
        is_json = (
            name in _JSON_FIELDS
            or (name == "delta" and "arguments" in str(holder.get("type")))
            or (name == "content" and self.name == "attachments")
        )
        return TextSlot(name=name, in_data=in_data, is_json=is_json and not in_data)

    def item(self) -> "TextSlot":
        """In a list. One under `input` is a history, and no tool's data."""
        return self._replace(name="") if self.name == "input" else self


_TOP = TextSlot()


class Redactor:
    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets
        self.count = 0  # of the texts that it has changed

    def name(self, text: str) -> str:
        """An id, or the name of a field: only keys are taken out."""
        left = self.secrets.only_keys.removed(text)
        self.count += left != text
        return left

    def value(self, value: Any, slot: TextSlot = _TOP) -> Any:
        """A copy of plain values."""
        if isinstance(value, str):
            return self.pieces([value], slot)[0]
        if isinstance(value, dict):
            return {self.name(name): self.value(item, slot.inner(value, name)) for name, item in value.items()}
        return [self.value(item, slot.item()) for item in value] if isinstance(value, list | tuple) else value

    def pieces(self, pieces: Sequence[str], slot: TextSlot) -> Sequence[str]:
        """Of one text. The piece in which a match starts gets the replacement, and the others lose their share."""
        whole = "".join(pieces)
        if slot.is_json and _is_json(whole):
            spans = list(self._spans_in_json(whole))
        else:
            spans = self._spans(whole, only_keys=slot.name in _PROTOCOL_FIELDS and not slot.in_data)
        if not spans:
            return pieces
        result = []
        for piece, stop in zip(pieces, accumulate(map(len, pieces)), strict=True):
            start = position = stop - len(piece)
            kept = []
            for begin, end in spans:
                if begin < stop and end > start:
                    kept += [whole[position:begin], REDACTED if begin >= start else ""]
                    position = end
            result.append("".join(kept) + whole[position:stop])
        return result

    def _spans(self, text: str, only_keys: bool = False) -> list[Span]:
        spans = (self.secrets.only_keys if only_keys else self.secrets).spans(text)
        self.count += bool(spans)
        return spans

    def _spans_in_json(self, text: str) -> Iterator[Span]:
        """String by string, so that it stays JSON, and comes out alike however an agent spells it again."""
        for string in _JSON_STRING.finditer(text):
            if spans := self._spans(jsontext.loads(string[0])):
                offsets = list(accumulate(map(len, _JSON_CHARACTER.findall(string[1])), initial=string.start(1)))
                yield from ((offsets[start], offsets[stop]) for start, stop in spans)


def _is_json(text: str) -> bool:
    try:
        return isinstance(jsontext.loads(text), dict | list)
    except ValueError:
        return False
