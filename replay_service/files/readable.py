"""JSON for people and for git: short lines, with each long text as `{"+": [its pieces]}`."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from replay_service import jsontext

_WIDTH = 100  # of a line, less its indentation
_JOIN = "+"
# A line ends at a line feed, or at the escape for one, as in a tool call's arguments.
_LINE_END = re.compile(r"(?<=\n)|(?<=\\n)")
_PIECE = re.compile(rf".{{1,{_WIDTH}}}\Z|.{{1,{_WIDTH - 1}}}[ ,]|.{{{_WIDTH}}}", re.DOTALL)
_LONGEST_UNSPLIT = 40  # a text this short stays whole, also with line ends in it


def dumps(records: Iterable[Any]) -> Iterator[bytes]:
    """One array of plain values."""
    separator = "[\n"
    for record in records:
        yield (separator + _laid_out(_split(record), "")).encode()
        separator = ",\n"
    yield b"\n]\n"


def joined(value: Any) -> Any:
    """The value that `dumps` was given, from the parsed one. Raises ValueError."""
    if isinstance(value, list):
        return list(map(joined, value))
    if not isinstance(value, dict):
        return value
    if _JOIN not in value:
        return {name[1:] if _is_reserved(name) else name: joined(item) for name, item in value.items()}
    pieces = value[_JOIN]
    if len(value) > 1 or not isinstance(pieces, list) or not all(isinstance(piece, str) for piece in pieces):
        raise ValueError(f'"{_JOIN}" must be the only field of its object, and hold a list of strings')
    return "".join(pieces)


def _is_reserved(name: str) -> bool:
    """A field of the data with such a name is written with one more `+`."""
    return set(name) == {_JOIN}


def _split(value: Any) -> Any:
    if isinstance(value, dict):
        return {_JOIN + name if _is_reserved(name) else name: _split(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_split, value))
    if isinstance(value, str) and len(value) > _LONGEST_UNSPLIT:
        pieces = [piece for line in _LINE_END.split(value) for piece in _PIECE.findall(line)]
        return {_JOIN: pieces} if len(pieces) > 1 else value
    return value


def _laid_out(value: Any, indent: str) -> str:
    if line := _on_one_line(value):
        return line
    inner = indent + "  "
    if isinstance(value, list):
        rows = [_laid_out(item, inner) for item in value]
        is_flat = not any(isinstance(item, dict | list) for item in value)
        return _block("[", _filled(rows) if is_flat else rows, "]", indent)
    if _JOIN in value:
        return _block(f'{{"{_JOIN}": [', map(_scalar, value[_JOIN]), "]}", indent)
    return _block("{", (f"{_scalar(name)}: {_laid_out(item, inner)}" for name, item in value.items()), "}", indent)


def _block(opening: str, rows: Iterable[str], closing: str, indent: str) -> str:
    return f"{opening}\n{indent}  " + f",\n{indent}  ".join(rows) + f"\n{indent}{closing}"


def _on_one_line(value: Any) -> str | None:
    """None for a list or an object that needs several."""
    if not isinstance(value, dict | list):
        return _scalar(value)
    is_object, items = isinstance(value, dict), list[str]()
    if is_object and _JOIN in value:
        return None
    for entry in value:
        if (item := _on_one_line(value[entry] if is_object else entry)) is None:
            return None
        items.append(f"{_scalar(entry)}: {item}" if is_object else item)
        if sum(map(len, items)) + 2 * len(items) > _WIDTH:
            return None
    return ("{%s}" if is_object else "[%s]") % ", ".join(items)


def _filled(items: list[str]) -> Iterator[str]:
    """Tokens or numbers, several to a line. A token that ends a line ends ours, so a change moves few others."""
    row = items[0]
    for item in items[1:]:
        if len(row) + len(item) + 2 > _WIDTH or row.endswith('\\n"'):
            yield row
            row = item
        else:
            row += f", {item}"
    yield row


def _scalar(value: Any) -> str:
    return jsontext.dumps(value).decode()
