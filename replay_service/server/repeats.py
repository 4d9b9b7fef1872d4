"""Answers a request that is, byte for byte, one that was a plain hit before. A load test sends many of those."""

from collections.abc import Hashable
from typing import NamedTuple

from xxhash import xxh3_128_intdigest

from replay_service.memo import Memo
from replay_service.server.exchange import Exchange
from replay_service.server.transport import Headers
from replay_service.settings import Settings

_REMEMBERED_REQUESTS = 1000


class EarlierHit(NamedTuple):
    headers: Headers
    script_key: Hashable


class Repeats:
    def __init__(self, settings: Settings) -> None:
        # With any of these, a call depends on earlier ones, or leaves more behind than a count.
        self._is_on = not (settings.on_repeat == "next" or settings.fault or settings.journal or settings.output)
        self._hits: Memo[EarlierHit] = Memo(_REMEMBERED_REQUESTS)

    def key_of(self, exchange: Exchange, body: bytes) -> Hashable:
        """It covers all that a request holds."""
        scope = exchange.scope
        head = hash((scope["method"], exchange.address.route, scope["query_string"], *exchange.headers.items()))
        return head, exchange.address[:3], xxh3_128_intdigest(body)

    def find(self, key: Hashable) -> EarlierHit | None:
        return self._hits.find(key)

    def add(self, key: Hashable, hit: EarlierHit) -> None:
        if self._is_on:
            self._hits.get(key, lambda: hit)
