"""The JSON records of a file, however it was saved: JSONL, one document or an array; BOM, UTF-16, gzip."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar, cast, overload

import msgspec

from replay_service import jsontext
from replay_service.errors import UserError

T = TypeVar("T")

_BUFFER_BYTES = 1 << 20
_CONSOLE_SUFFIXES = (".log", ".txt")  # captured output, where a harness mixes stderr in


class LogError(UserError):
    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(f"{path}:{line}: {cause}" if line else f"{path}: {cause}")
        self.cause = cause


class LogFile:
    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.path = path
        self.line: int | None = None  # of the record last handed out
        self._warn = warn

    def error(self, cause: str) -> LogError:
        return LogError(self.path, self.line, cause)

    def warn(self, cause: str) -> None:
        self._warn(str(self.error(cause)))

    def head(self, size: int = 65536) -> bytes:
        """The first bytes, as UTF-8."""
        with self._lines() as lines:
            head = b""
            for line in lines:
                head += line[:size]
                if len(head) >= size:
                    break
            return head[:size]

    @overload
    def records(self) -> Iterator[Any]: ...
    @overload
    def records(self, shape: type[T]) -> Iterator[T]: ...
    def records(self, shape: Any = Any) -> Iterator[Any]:
        """Each line's value, or each item of a file that is one array, validated against `shape`."""
        try:
            with self._lines() as lines:
                yield from self._parse(self._content(lines), shape)
        except msgspec.ValidationError as error:
            raise self.error(str(error)) from None

    def _content(self, lines: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
        """The numbered lines that hold something."""
        console = self.path.suffix in _CONSOLE_SUFFIXES
        for number, line in enumerate(lines, 1):
            if line.isspace() or not line:
                continue
            if console and number == 1 and line.strip() in (b"{", b"["):
                console = False
            if console and not line.startswith((b"{", b"[{")):
                self.line = number
                self.warn("passed over a line of console output")
                continue
            yield number, line

    def _parse(self, lines: Iterator[tuple[int, bytes]], shape: Any) -> Iterator[Any]:
        first = True
        for self.line, line in lines:
            try:
                if line.lstrip()[:1] == b"[":
                    values = msgspec.convert(jsontext.loads(line), list[shape])
                else:
                    values = [jsontext.loads_as(line, shape)]
            except msgspec.ValidationError:
                raise
            except ValueError as error:
                if first:
                    yield from self._document([(self.line, line), *lines], shape)
                elif next(lines, None) is None:
                    self.warn("the last line is torn and was left out")
                else:
                    raise self.error(f"not valid JSON: {_cause(error)}") from None
                return
            first = False
            yield from values

    def _document(self, lines: list[tuple[int, bytes]], shape: Any) -> Iterator[Any]:
        """A file whose values span lines: one indented document, or several in a row."""
        try:
            text = b"".join(line for _, line in lines).decode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            self.line = lines[error.object.count(b"\n", 0, error.start)][0]
            raise self.error(_cause(error)) from None
        decoder, position, row = json.JSONDecoder(), 0, 0
        while (start := _next_value(text, position)) < len(text):
            row += text.count("\n", position, start)
            self.line = lines[row][0]
            try:
                value, position = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                self.line = _damaged_line(lines, error.lineno)
                raise self.error(f"not valid JSON: {_cause(error)}") from None
            except (ValueError, RecursionError) as error:
                raise self.error(f"not valid JSON: {error}") from None
            row += text.count("\n", start, position)
            yield from msgspec.convert(value if isinstance(value, list) else [value], list[shape])

    @contextmanager
    def _lines(self) -> Iterator[Iterator[bytes]]:
        try:
            with self.path.open("rb", buffering=_BUFFER_BYTES) as raw:
                stream = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if raw.read(2) == b"\x1f\x8b" else raw
                raw.seek(0)
                encoding = json.detect_encoding(stream.read(4))
                stream.seek(0)
                if encoding.startswith("utf-8"):
                    # Files joined with `cat` have a BOM at the start of each.
                    yield (line.removeprefix(codecs.BOM_UTF8) for line in stream)
                else:
                    with io.TextIOWrapper(stream, encoding, "surrogatepass", newline="\n") as text:
                        yield (line.encode(errors="surrogatepass") for line in text)
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise self.error(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _next_value(text: str, position: int) -> int:
    while position < len(text) and text[position] in " \t\r\n":
        position += 1
    return position


def _damaged_line(lines: list[tuple[int, bytes]], failed_row: int) -> int:
    """A JSONL file whose first line is cut short fails only on its second."""
    if failed_row == 2 and lines[0][1].startswith(b'{"'):
        return lines[0][0]
    return lines[min(failed_row, len(lines)) - 1][0]


def _cause(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "not UTF-8 text" if isinstance(error, UnicodeDecodeError) else str(error)
