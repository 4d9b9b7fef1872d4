"""One timed, streamed call."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import aiohttp
from msgspec import Struct

from replay_service.dialects import chat
from replay_service.dialects.base import InvalidRequest, json_arguments
from replay_service.dialects.sse import EventReader
from replay_service.trajectory import Turn

_SERVER_TIME = re.compile(r";\s*dur=(\d+(?:\.\d+)?)")


class Sample(Struct, kw_only=True):
    instance: str
    turn: int
    started: float  # Unix time
    request_bytes: int
    expected_prefix_tokens: int | None = None
    error: str | None = None
    first_token_ms: float | None = None
    inter_token_ms: list[float] = []
    end_to_end_ms: float | None = None
    server_ms: float | None = None  # from Server-Timing
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    as_recorded: bool = False


async def call(
    client: aiohttp.ClientSession,
    url: str,
    headers: Mapping[str, str],
    body: bytes,
    recorded: Turn,
    sample: Sample,
    now: Callable[[], float],
) -> None:
    """Fills `sample` in. The stream is parsed only after its end, to keep that out of the times."""
    start = now()
    try:
        async with client.post(url, data=body, headers=headers, allow_redirects=False) as response:
            chunks = [(now(), chunk) async for chunk in response.content.iter_any()]
    except TimeoutError:
        sample.error = "timed out"
        return
    except aiohttp.ClientError as error:
        sample.error = f"{type(error).__name__}: {getattr(error, 'strerror', None) or 'the connection failed'}"
        return
    if response.status != 200:
        sample.error = f"HTTP {response.status}"
        return
    if times := _SERVER_TIME.findall(response.headers.get("server-timing", "")):
        sample.server_ms = max(map(float, times))
    try:
        read_stream([(arrival - start, chunk) for arrival, chunk in chunks], recorded, sample)
    except (InvalidRequest, ValueError, LookupError, TypeError, AttributeError):
        sample.error = "not a Chat Completions stream"
    # A real model answers as it likes, but a replay service must give the recording.
    if "x-replay-outcome" in response.headers and not (sample.as_recorded or sample.error):
        sample.error = f"not the recorded reply ({response.headers['x-replay-outcome'][:20]})"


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
        sample.error = "the stream did not finish"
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
