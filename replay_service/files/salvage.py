"""What can still be read of a line that should hold one JSON object, and does not."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

_SPLICE = re.compile(r'(?<![:,\[\s])\{"')  # an object where JSON allows none
_MOST_SPLICES = 8
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{}\[\],]')
# What may follow the last comma or bracket: a key, and the start of a value.
_OPEN_END = re.compile(r'\s*+("(?:[^"\\]|\\.)*+"\s*(:\s*)?)?("(?:[^"\\]|\\.)*+["\\]?|[\w.+-]*)\s*')
_CLOSERS = {"{": "}", "[": "]"}


class Damage(NamedTuple):
    """Text that is no whole record."""

    beginning: dict[str, Any]  # the fields that are left of a record that was cut short
    may_be_several: bool  # it is garbled, so any number of records may be lost in it


def pieces_of(line: bytes) -> Iterator[dict[str, Any] | Damage]:
    """The whole records of a line in which one write ran into another, and the damage between them, in order."""
    text, end = line.decode(errors="surrogateescape").strip(), 0
    while record := _record_at(text, end):
        yield record[0]
        end = next_start(text, record[1])
    if end and end == len(text):
        return
    text = text[end:]
    splices = [splice.start() for splice in islice(_SPLICE.finditer(text), _MOST_SPLICES)]
    for start in sorted({*splices, *_object_at_error(text)}):
        if (record := _record_at(text, start)) and record[1] == len(text):
            yield from (damage_in(text[:start]), record[0])
            return
    yield damage_in(text)


def _record_at(text: str, start: int) -> tuple[dict[str, Any], int] | None:
    """With the position after it."""
    try:
        value, stop = json.JSONDecoder().raw_decode(text, start)
        text[start:stop].encode()  # raises for bytes that were not UTF-8
    except (ValueError, RecursionError):
        return None
    return (value, stop) if isinstance(value, dict) else None


def next_start(text: str, position: int) -> int:
    while text[position : position + 1].isspace():
        position += 1
    return position


def _object_at_error(text: str) -> list[int]:
    """A write that starts inside another one's string shows as an error just after its own first quote."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return [start] if (start := text.find('{"', max(error.pos - 2, 0))) in range(error.pos + 8) else []
    except (ValueError, RecursionError):
        pass
    return []


def damage_in(text: str) -> Damage:
    if '"' not in text and text.isprintable():  # a program's message, or the first character of a record
        return Damage({}, may_be_several=False)
    # A closing brace may end a second record, which then looks like a value of the first.
    beginning = None if text.endswith("}") else _beginning_of(text)
    return Damage(beginning or {}, may_be_several=beginning is None)


def _beginning_of(text: str) -> dict[str, Any] | None:
    """Closes what is open after the last comma or bracket. None unless `text` is an object that only stops early."""
    closers: list[str] = []
    whole = rest = 0
    for token in _TOKEN.finditer(text):
        if token[0] in _CLOSERS:
            closers.append(_CLOSERS[token[0]])
        elif token[0] in ("}", "]"):
            del closers[-1:]
        if not token[0].startswith('"'):
            whole, rest = token.start() if token[0] == "," else token.end(), token.end()
    if text.startswith("{") and _OPEN_END.fullmatch(text, rest) and "\0" not in text:
        for kept in (text, text[:whole]):
            with suppress(ValueError, RecursionError):
                return dict(json.loads(kept + "".join(reversed(closers))))
    return None
