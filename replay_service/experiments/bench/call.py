"""One timed, streamed call."""

import errno
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Literal

import aiohttp
from msgspec import Struct

from replay_service.dialects import chat
from replay_service.dialects.base import InvalidRequest, json_arguments
from replay_service.dialects.sse import EventReader
from replay_service.experiments.bench.connections import Connections, Received
from replay_service.trajectory import Turn

_SERVER_TIME = re.compile(r";\s*dur=(\d+(?:\.\d+)?)")
_BUSY_STATUSES = (429, 503, 529)
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)  # on our side
_DETAIL_LENGTH = 300

FromLoad = Literal["yes", "no", "maybe"]  # whether too many calls at once are the cause of an error


class Sample(Struct, kw_only=True):
    instance: str
    attempt: int = 0
    turn: int
    started: float  # Unix time
    request_bytes: int
    expected_prefix_tokens: int | None = None
    prefix_is_estimate: bool = False
    resent: bool = False  # the server had closed the connection of the first try, which is not timed
    error: str | None = None
    error_detail: str | None = None  # the start of the server's answer
    error_from_load: FromLoad | None = None
    first_token_ms: float | None = None
    inter_token_ms: list[float] = []
    end_to_end_ms: float | None = None
    server_ms: float | None = None  # from Server-Timing
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    as_recorded: bool = False

    def fail(self, error: str, from_load: FromLoad) -> None:
        self.error, self.error_from_load = error, from_load


async def call(
    connections: Connections, url: str, headers: Mapping[str, str], body: bytes, recorded: Turn, sample: Sample
) -> None:
    """Fills `sample` in. The stream is parsed only after its end, to keep that out of the times."""
    try:
        received = await connections.post(url, headers, body)
    except TimeoutError:
        sample.fail("timed out", from_load="maybe")
        return
    except aiohttp.ClientError as error:
        cause = getattr(error, "strerror", None) or "the connection failed"
        ours = getattr(error, "errno", None) in _OUT_OF_SOCKETS
        sample.fail(f"{type(error).__name__}: {cause}", from_load="no" if ours else "maybe")
        return
    sample.resent = received.resent
    if received.status != 200:
        sample.fail(f"HTTP {received.status}", _from_load(received.status))
        sample.error_detail = _detail(received, headers.get("authorization", "").removeprefix("Bearer "))
        return
    if times := _SERVER_TIME.findall(received.headers.get("server-timing", "")):
        sample.server_ms = max(map(float, times))
    try:
        read_stream(received.chunks, recorded, sample)
    except (InvalidRequest, ValueError, LookupError, TypeError, AttributeError):
        sample.fail("not a Chat Completions stream", from_load="maybe")
    # A real model answers as it likes, but a replay service must give the recording.
    if "x-replay-outcome" in received.headers and not (sample.as_recorded or sample.error):
        sample.fail(f"not the recorded reply ({received.headers['x-replay-outcome'][:20]})", from_load="no")


def _from_load(status: int) -> FromLoad:
    if status in _BUSY_STATUSES:
        return "yes"
    return "maybe" if status >= 500 or status == 408 else "no"


def _detail(received: Received, key: str) -> str | None:
    if received.status in (401, 403):  # such an answer may quote a part of the key
        return None
    text = b"".join(chunk for _, chunk in received.chunks).decode(errors="replace")
    return " ".join((text.replace(key, "[key]") if key else text).split())[:_DETAIL_LENGTH] or None


def read_stream(chunks: Sequence[tuple[float, bytes]], recorded: Turn, sample: Sample) -> None:
    """`chunks` have their arrival in seconds from the request."""
    reader, events, arrivals = EventReader(), [], []
    for arrival, chunk in chunks:
        for event in reader.feed(chunk):
            events.append(event)
            if chat.DIALECT.deltas.paths(event.fields or {}):
                arrivals.append(arrival * 1000)
    body = chat.assemble(events)
    reply = chat.read_reply(body) if body else None
    if reply is None:
        sample.fail("the stream did not finish", from_load="maybe")
        return
    sample.first_token_ms = round(arrivals[0], 3) if arrivals else None
    sample.inter_token_ms = [round(later - earlier, 3) for earlier, later in pairwise(arrivals)]
    sample.end_to_end_ms = round(chunks[-1][0] * 1000, 3)
    if usage := reply.usage:
        sample.prompt_tokens, sample.completion_tokens = usage.prompt_tokens, usage.completion_tokens
        sample.cached_tokens = usage.cached_tokens
    sample.as_recorded = _content(reply) == _content(recorded)


def _content(turn: Turn) -> object:
    return turn.text, turn.reasoning, [(call.id, call.name, json_arguments(call)) for call in turn.calls]
