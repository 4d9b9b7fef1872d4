"""JSON arrays that are too long to hold in memory, read one item at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from replay_service.files.unpacking import RecordTooLarge

_PIECE_BYTES = 1 << 20
_SPACE = re.compile(r"[ \t\r\n]*")
_LONGEST_TOKEN = 32  # other than a string. An error this near the end of what was read may only need more text


class ArrayReader:
    """Reads UTF-8 text that holds arrays. Raises ValueError, and `line` then says where."""

    def __init__(self, stream: IO[bytes], item_bytes: int) -> None:
        self._stream, self._item_bytes = stream, item_bytes
        self._decode = codecs.getincrementaldecoder("utf-8-sig")("surrogatepass").decode
        self._parse = json.JSONDecoder().raw_decode
        self._text, self._position = "", 0
        self.line = 1  # at `_position`

    def arrays(self) -> Iterator[Iterator[Any]]:
        """Read each to its end before asking for the next."""
        while self._next_character():
            self._pass_over("[")
            yield self._items()

    def _items(self) -> Iterator[Any]:
        if self._next_character() != "]":
            yield self._item()
            while self._next_character() != "]":
                self._pass_over(",")
                yield self._item()
        self._pass_over("]")

    def _item(self) -> Any:
        self._next_character()
        while True:
            try:
                item, end = self._parse(self._text, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - _LONGEST_TOKEN or error.msg.startswith("Unterminated string")
                if not (is_cut and self._read_more()):
                    self._move_to(error.pos)
                    raise ValueError(error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise ValueError("nested too deeply") from None
            else:
                if end < len(self._text) - _LONGEST_TOKEN or not self._read_more():  # a number may go on
                    self._move_to(end)
                    return item

    def _pass_over(self, expected: str) -> None:
        if self._next_character() != expected:
            raise ValueError(f"Expecting '{expected}'")
        self._position += 1

    def _next_character(self) -> str:
        """The next that is no space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._move_to(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is waiting, so that a long item is parsed only a few times."""
        waiting = len(self._text) - self._position
        if waiting > self._item_bytes:
            self._text = ""  # the exception's traceback would keep it
            raise RecordTooLarge
        piece = self._stream.read(max(_PIECE_BYTES, min(waiting, self._item_bytes - waiting)))
        if piece:
            self._text, self._position = self._text[self._position :] + self._decode(piece), 0
        return bool(piece)
