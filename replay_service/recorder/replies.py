"""Reads along with one reply of the upstream, and makes a turn of it."""

import base64
from collections.abc import Callable, Mapping
from itertools import chain, pairwise
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from replay_service.dialects import wire as stored
from replay_service.dialects.base import Dialect, InvalidRequest, Json
from replay_service.dialects.sse import SentEvent
from replay_service.recorder.stream import StreamLog, condensed
from replay_service.trajectory import OTHER_API, EventRun, Opaque, RetryHeader, Timing, Turn, Wire

UNREADABLE = (InvalidRequest, ValueError, LookupError, TypeError, AttributeError, RecursionError)
_KEY_REFUSED = (401, 403)  # about who asked, and not about what was asked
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
        self._retry_headers: dict[RetryHeader, str] = {}
        self._chunks: list[bytes] = []
        self._stream: StreamLog | None = None

    def start(self, status: int, headers: Mapping[str, str]) -> None:
        self._status, self._content_type = status, headers.get("content-type", "")
        self._stream = StreamLog(self._dialect) if "event-stream" in self._content_type and status == 200 else None
        for name in get_args(RetryHeader) if status >= 400 else ():
            if (value := headers.get(name, "").strip()) and value.isascii() and value.isprintable():
                self._retry_headers[name] = value

    def feed(self, chunk: bytes) -> bool:
        """Whether the stream's closing event has come."""
        self._room -= len(chunk)
        if self._room < 0:
            self._chunks, self._stream = [], None
        elif self._stream is None:
            self._chunks.append(chunk)
        else:
            self._stream.feed(chunk, self._now())
            return self._stream.has_ended
        return False

    def is_whole(self) -> bool:
        """Whether the reply is finished, though closing events may be still to come."""
        try:
            stream = self._stream
            return bool(stream and (runs := stream.so_far()[0]) and (stream.has_ended or self._assemble(runs)))
        except UNREADABLE:
            return False

    def turn(self) -> Turn:
        """Raises NoTurn."""
        if self._room < 0:
            raise NoTurn("its reply is larger than four times --max-body-bytes")
        content = b"".join(self._chunks)
        if 300 <= self._status < 400 or self._status in _KEY_REFUSED:
            raise NoTurn(f"the upstream answered {self._status}", is_upstream_error=True)
        if self._stream is None and self._status == 200 and content.lstrip().startswith((b"data:", b"event:")):
            self._stream = StreamLog(self._dialect)  # a stream under the wrong content type
            self._stream.feed(content, self._now())
        if self._stream:
            self._stream.feed(b"\n\n", self._now())
        runs, arrivals = self._stream.so_far() if self._stream else ([], [])
        turn = self._of_stream(runs) if runs else self._of_body(content)
        wire = turn.wire and replace(turn.wire, headers=self._retry_headers)
        return replace(turn, wire=wire, timing=self._timing(turn, runs, arrivals))

    def _assemble(self, runs: list[EventRun]) -> Json | None:
        return self._dialect.assemble(list(condensed(runs, self._dialect.deltas))) if self._dialect else {}

    def _of_stream(self, runs: list[EventRun]) -> Turn:
        wire = stored.of_runs(self._api, runs, self._dialect.envelope_key if self._dialect else None)
        try:
            body = self._assemble(runs)
        except UNREADABLE:
            body = {}
        if body is None and not wire.is_error:
            raise NoTurn("its stream ended before the reply did")
        has_broken_json = any(SentEvent(run.data).fields is None and str(run.data).startswith("{") for run in runs)
        return self._viewed({} if has_broken_json else body or {}, wire)  # a view would lack what that event held

    def _of_body(self, content: bytes) -> Turn:
        try:
            value: Any = _decode(content)
        except (ValueError, RecursionError):
            return self._of_other_content(content)
        if self._dialect and self._status == 200 and isinstance(value, list) and all(type(v) is dict for v in value):
            runs = stored.Runs()  # a stream as one array
            for chunk in value:
                runs.add(SentEvent(chunk, ""))
            return self._of_stream(runs.so_far()) if value else self._of_other_content(content)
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
            view = (
                self._dialect.read_reply(body) if self._dialect and self._status == 200 and not wire.is_error else None
            )
            view = view and msgspec.convert(msgspec.to_builtins(view), Turn)  # one wrong type would spoil the file
        except UNREADABLE:
            view = None
        if view:
            parts = tuple(part if isinstance(part, Opaque) else replace(part, native=None) for part in view.parts)
            return replace(view, parts=parts, native=None, wire=wire)
        return Turn((), wire=wire, unread=True)

    def _timing(self, turn: Turn, runs: list[EventRun], arrivals: list[float]) -> Timing:
        moments = [round((arrival - self._started) * 1000) for arrival in arrivals]
        first_token = None
        if self._dialect and not turn.unread:
            paths = self._dialect.deltas.paths_in
            timed = zip(chain.from_iterable(map(stored.events_of_run, runs)), arrivals, strict=True)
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
