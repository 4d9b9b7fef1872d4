"""Reads along with one reply of the upstream, and makes a turn of it."""

import base64
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import msgspec
from msgspec.structs import replace

from replay_service import jsontext
from replay_service.dialects import wire as stored
from replay_service.dialects.base import Dialect, InvalidRequest, Json
from replay_service.dialects.sse import EventReader, SentEvent
from replay_service.trajectory import OTHER_API, Opaque, Timing, Turn, Wire

UNREADABLE = (InvalidRequest, ValueError, LookupError, TypeError, AttributeError, RecursionError)
_CURABLE_STATUSES = {401, 402, 403, 407, 408, 409, 425, 429, 499}  # by a retry, a key or a payment
_ABOUT_THE_ACCOUNT = re.compile(r"api.?key|credit balance|billing|quota", re.IGNORECASE)
_ABOUT_THE_PROMPT = re.compile(
    r"context.(?:length|window|size)|prompt is too long|flagged|content.(?:filter|policy)|tool_use_failed",
    re.IGNORECASE,
)
_ABOUT_THE_REQUEST = re.compile(rf"{_ABOUT_THE_PROMPT.pattern}|invalid.(?:request|prompt|argument)", re.IGNORECASE)
# By API, what each closing event holds. A chunk without it can be parsed later, with others, which costs far less.
_CLOSING_SIGNS = {
    "chat": re.compile(rb"\[DONE\]"),
    "messages": re.compile(rb'"(?:message_stop|error)"'),
    "responses": re.compile(rb'"(?:response\.(?:completed|incomplete|done|failed)|error)"'),
}
_ANY_CHUNK = re.compile(b"")
_MOST_UNPARSED = 256  # chunks, so that a long reply holds other streams up only briefly
_decode = msgspec.json.Decoder().decode


class NoTurn(Exception):
    """The call is not recorded. The message says why, and quotes nothing of it."""

    def __init__(self, cause: str, is_upstream_error: bool = False) -> None:
        super().__init__(cause)
        self.is_upstream_error = is_upstream_error


class ReplyReader:
    def __init__(self, dialect: Dialect | None, now: Callable[[], float], unix_time: float, limit: int) -> None:
        """`dialect` is None on a route that we do not know. Make it just before the request is sent."""
        self._dialect, self._now, self._unix_time, self._room = dialect, now, unix_time, limit
        self._started = now()
        self._status, self._content_type = 200, ""
        self._chunks: list[bytes] = []
        self._reader: EventReader | None = None
        self._events: list[SentEvent] = []
        self._arrivals: list[float] = []
        self._unparsed: list[tuple[float, bytes]] = []  # chunks of a stream, each with its time
        self._may_close = _CLOSING_SIGNS.get(self._api, _ANY_CHUNK).search
        self._has_ended = False
        self.assembled: Json | None = None  # what a stream's events come to, once `turn` has worked that out

    def start(self, status: int, content_type: str) -> None:
        self._status, self._content_type = status, content_type
        self._reader = EventReader() if "event-stream" in content_type and status == 200 else None

    def feed(self, chunk: bytes) -> bool:
        """Whether the stream's closing event has come."""
        self._room -= len(chunk)
        if self._room < 0:
            self._chunks, self._events, self._unparsed = [], [], []
        elif self._reader is None:
            self._chunks.append(chunk)
        elif self._reader.is_within_event or self._may_close(chunk) or not chunk.endswith((b"\n\n", b"\r\n\r\n")):
            self._catch_up()
            events = self._parse([(self._now(), chunk)])
            self._has_ended = self._has_ended or bool(self._dialect and any(map(self._dialect.is_last, events)))
        else:
            self._unparsed.append((self._now(), chunk))
            if len(self._unparsed) >= _MOST_UNPARSED:
                self._catch_up()
        return self._has_ended

    def _catch_up(self) -> None:
        if self._unparsed:
            self._parse(self._unparsed)
            self._unparsed.clear()

    def _parse(self, chunks: list[tuple[float, bytes]]) -> list[SentEvent]:
        """The events that these add."""
        assert self._reader
        events = []
        for arrival, chunk in chunks:
            for event in self._reader.feed(chunk):
                events.append(event)
                self._arrivals.append(arrival)
        self._events += events
        return events

    def is_whole(self) -> bool:
        """Whether the reply is finished, though closing events may be still to come."""
        self._catch_up()
        try:
            return bool(self._dialect and self._events and self._dialect.assemble(self._events))
        except UNREADABLE:
            return False

    def turn(self) -> Turn:
        """Raises NoTurn."""
        if self._room < 0:
            raise NoTurn("its reply is larger than four times --max-body-bytes")
        content = b"".join(self._chunks)
        if self._status >= 300 and not self._is_lasting_error(content):
            raise NoTurn(f"the upstream answered {self._status}, which a retry may cure", is_upstream_error=True)
        if self._reader is None and self._status == 200 and content.lstrip().startswith((b"data:", b"event:")):
            self._reader = EventReader()  # a stream under the wrong content type
            self.feed(content)
        self.feed(b"\n\n" if self._reader else b"")
        self._catch_up()
        turn = self._of_stream() if self._events else self._of_body(content)
        return replace(turn, timing=self._timing(turn))

    def _is_lasting_error(self, content: bytes) -> bool:
        message = content.decode(errors="replace")
        if self._status in (400, 403, 413) and _ABOUT_THE_PROMPT.search(message):
            return True
        is_curable = self._status in _CURABLE_STATUSES or _ABOUT_THE_ACCOUNT.search(message)
        return 400 <= self._status < 500 and not is_curable

    def _of_stream(self) -> Turn:
        dialect = self._dialect
        wire = stored.of_events(self._api, self._events, dialect.envelope_key if dialect else None)
        try:
            body = self.assembled = dialect.assemble(self._events) if dialect else {}
        except UNREADABLE:
            body = {}
        if body is None:
            raise NoTurn("its stream ended before the reply did")
        texts = [event for event in self._events if type(event.data) is str]
        has_broken_json = any(event.fields is None and event.data.startswith("{") for event in texts)
        return self._viewed({} if has_broken_json else body, wire)  # a view would lack what that event held

    def _of_body(self, content: bytes) -> Turn:
        try:
            value: Any = _decode(content)
        except (ValueError, RecursionError):
            return self._of_other_content(content)
        if self._dialect and self._status == 200 and isinstance(value, list) and all(type(v) is dict for v in value):
            self._events = [SentEvent(chunk, "") for chunk in value]  # a stream as one array
            return self._of_stream() if value else self._of_other_content(content)
        if not isinstance(value, dict):
            return self._of_other_content(content)
        echoed = self._dialect.echoed_fields if self._dialect else ()
        return self._viewed(value, stored.of_body(self._api, value, echoed, self._status))

    def _of_other_content(self, content: bytes) -> Turn:
        wire = Wire(api=self._api, status=self._status, content_type=self._content_type or None)
        try:
            wire = replace(wire, text=content.decode())
        except UnicodeDecodeError:
            return Turn((), wire=replace(wire, base64=base64.b64encode(content).decode()), unread=True)
        return self._viewed(SentEvent(content.decode().strip()).fields or {}, wire)  # JSON with NaN, perhaps

    def _viewed(self, body: Json, wire: Wire) -> Turn:
        """With our typed view of the reply, if there is one to be had."""
        try:
            view = self._dialect.read_reply(body) if self._dialect and self._status == 200 else None
            view = view and msgspec.convert(msgspec.to_builtins(view), Turn)  # one wrong type would spoil the file
        except UNREADABLE:
            view = None
        if view:
            parts = tuple(part if isinstance(part, Opaque) else replace(part, native=None) for part in view.parts)
            return replace(view, parts=parts, native=None, wire=wire)
        error = body.get("error") if self._dialect and self._status == 200 else None
        if error and not _ABOUT_THE_REQUEST.search(jsontext.arguments_text(error)):
            raise NoTurn("the upstream reported an error, which a retry may cure", is_upstream_error=True)
        return Turn((), wire=wire, unread=True)

    def _timing(self, turn: Turn) -> Timing:
        arrivals = self._arrivals if len(self._arrivals) == len(self._events) and self._events else []
        moments = [round((arrival - self._started) * 1000) for arrival in arrivals]
        first_token = None
        if self._dialect and not turn.unread:
            paths = self._dialect.deltas.paths_in
            timed = zip(self._events, arrivals, strict=False)
            first_token = next((arrival for event, arrival in timed if paths(event.fields or {})), None)
        return Timing(
            started=round(self._unix_time, 4),
            first_token=None if first_token is None else round(first_token - self._started, 4),
            duration=round((arrivals[-1] if arrivals else self._now()) - self._started, 4),
            events=tuple([later - earlier for earlier, later in pairwise([0, *moments])]),
        )

    @property
    def _api(self) -> str:
        return self._dialect.name if self._dialect else OTHER_API
