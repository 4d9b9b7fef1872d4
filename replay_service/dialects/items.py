"""Reads a request's history without parsing all of it.

A run sends its earlier items again with every call, so what each one comes to is remembered by a hash of its bytes.
"""

import json
import struct
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

from msgspec import Raw
from msgspec.json import Decoder
from xxhash import xxh3_64_intdigest

from replay_service import jsontext
from replay_service.dialects.base import InvalidRequest, Json, objects, request_object
from replay_service.identity import ROLE_LETTERS, History, fields_digest, identity
from replay_service.memo import Memo
from replay_service.trajectory import Message

Item = Raw | bytes  # the JSON of one element of a request's history
Entry = TypeVar("Entry")  # an item, or several that are read together

_REMEMBERED_ITEMS = 100_000
_SUMMARY = struct.Struct("=B7xqq")  # of a message: its role, its identity, and the digest of its fields
_skim = Decoder(dict[str, list[Raw] | dict[str, Any] | str | int | float | bool | None]).decode


def skimmed(body: bytes, history_field: str) -> tuple[Json, list[Item]]:
    """A request's other fields, and the items of its history. If that is no list, it stays among the fields."""
    try:
        fields: Json = _skim(body)
        for name, value in fields.items():
            if type(value) is list and name != history_field:
                fields[name] = list(map(jsontext.loads, value))
    except (ValueError, RecursionError):  # not strict JSON, or none at all
        fields = request_object(body)
        if isinstance(fields.get(history_field), list):
            fields[history_field] = [json.dumps(item).encode() for item in objects(fields, history_field)]
    return fields, fields.pop(history_field) if isinstance(fields.get(history_field), list) else []


def object_in(item: Item, history_field: str) -> Json:
    try:
        value = jsontext.loads(item)
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"every item of `{history_field}` must be an object")
    return value


def keys_of(items: Sequence[Item]) -> list[int]:
    return list(map(xxh3_64_intdigest, items))


class HistoryReader(Generic[Entry]):
    def __init__(self, read: Callable[[Entry], Sequence[Message]]) -> None:
        """`read` gives the messages in one entry, or raises InvalidRequest."""
        self._read = read
        self._known: Memo[bytes] = Memo(_REMEMBERED_ITEMS)

    def __call__(self, entries: Sequence[Entry], keys: Sequence[int]) -> History:
        parsed: dict[int, Sequence[Message]] = {}

        def read(number: int) -> Sequence[Message]:
            if number not in parsed:
                parsed[number] = self._read(entries[number])
            return parsed[number]

        summaries, size = self._known.get_all(keys, range(len(keys)), lambda n: _summary(read(n))), _SUMMARY.size
        joined = b"".join(summaries)
        starts: list[int] = []  # of each entry in `joined`

        def message(position: int) -> Message:
            if not starts:
                starts[:] = accumulate(map(len, summaries), initial=0)
            number = bisect_right(starts, position * size) - 1
            return read(number)[position - starts[number] // size]

        digests = memoryview(joined).cast("q")
        return History(joined[::size], digests[1::3].tolist(), digests[2::3].tolist(), message)


def _summary(messages: Sequence[Message]) -> bytes:
    return b"".join([_SUMMARY.pack(ROLE_LETTERS[m.role], identity(m), fields_digest(m.fields)) for m in messages])
