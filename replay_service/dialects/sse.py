"""Server-sent events: read from bytes as they arrive, and written again."""

from codecs import BOM_UTF8
from typing import Any, NamedTuple

import msgspec

from replay_service import jsontext

_decode_object = msgspec.json.Decoder(dict).decode


class SentEvent(NamedTuple):
    data: Any  # a JSON object, the text of anything else, or None for a comment
    head: str | None = None  # the lines before the data, if they are not `event:` and the data's `type`

    @property
    def fields(self) -> dict[str, Any] | None:
        """Also of data that stayed text because it is not strict JSON, as with NaN."""
        if isinstance(self.data, str) and self.data.startswith("{"):
            try:
                return dict(jsontext.loads(self.data))
            except ValueError:
                return None
        return self.data if isinstance(self.data, dict) else None

    def encode(self) -> bytes:
        head = _usual_head(self.data) if self.head is None else self.head
        start = f"{head}\n".encode(errors="replace") if head else b""
        if isinstance(self.data, dict):
            return b"%bdata: %b\n\n" % (start, jsontext.dumps(self.data))
        lines = [] if self.data is None else [f"data: {line}\n" for line in str(self.data).split("\n")]
        return b"%b%b\n" % (start, "".join(lines).encode(errors="replace"))


def _usual_head(data: Any) -> str:
    return f"event: {data['type']}" if isinstance(data, dict) and "type" in data else ""


class EventReader:
    def __init__(self) -> None:
        self._partial = bytearray()
        self._head: list[bytes] = []
        self._data: list[bytes] = []

    @property
    def is_within_event(self) -> bool:
        return bool(self._partial or self._head or self._data)

    def feed(self, chunk: bytes) -> list[SentEvent]:
        """The events that `chunk` completes."""
        self._partial += chunk
        if b"\n" not in chunk:
            return []
        *lines, rest = bytes(self._partial).split(b"\n")
        self._partial, events = bytearray(rest), []
        for line in (line.removeprefix(BOM_UTF8) for line in lines):
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" ").removesuffix(b"\r"))
            elif line.strip():
                self._head.append(line.removesuffix(b"\r"))
            elif self._data or self._head:
                events.append(self._take_event())
        return events

    def _take_event(self) -> SentEvent:
        text, head = b"\n".join(self._data), b"\n".join(self._head).decode(errors="replace")
        try:
            data: Any = _decode_object(text)
        except (ValueError, RecursionError):
            data = text.decode(errors="replace") if self._data else None
        self._head, self._data = [], []
        return SentEvent(data, None if head == _usual_head(data) else head)
