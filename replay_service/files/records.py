"""The JSON records of a file, however it was saved: JSONL, one document or an array; BOM, UTF-16, gzip."""

import codecs
import gzip
import io
import json
import re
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
_ARRAY = re.compile(rb"\s*\[")
_RECORD = re.compile(rb'\s*\[?\s*\{\s*"')
_INDENTED = re.compile(rb'\s*(\{\s*\n\s*"|\[\s*\n\s*[{\[]|\[\s*\{\s*\n|[{\[].*[,\[]\s*\n)')


class LogError(UserError):
    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(f"{path}:{line}: {cause}" if line else f"{path}: {cause}")
        self.line = line
        self.cause = cause


class LogFile:
    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.path = path
        self.line: int | None = None  # of the record last handed out
        self.raw: bytes | None = None  # that record's text, where it is a whole line
        self._warn = warn

    def error(self, cause: str) -> LogError:
        return LogError(self.path, self.line, cause)

    def warn(self, cause: str) -> None:
        self._warn(str(self.error(cause)))

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @property
    def is_console(self) -> bool:
        return self.suffix in _CONSOLE_SUFFIXES

    def head(self, size: int = 65536) -> bytes:
        """The first bytes, as UTF-8."""
        with self._open() as (stream, encoding):
            return stream.read(size).decode(encoding, "replace").encode()

    @overload
    def records(self) -> Iterator[Any]: ...
    @overload
    def records(self, shape: type[T]) -> Iterator[T]: ...
    def records(self, shape: Any = Any) -> Iterator[Any]:
        """Each line's value, or each item of a file that is one array, validated against `shape`."""
        try:
            for value in self._values(shape):
                if isinstance(value, list):
                    yield from (jsontext.convert(item, shape) for item in value)
                else:
                    yield value
        except msgspec.ValidationError as error:
            raise self.error(str(error)) from None

    def values(self) -> Iterator[Any]:
        """As `records`, but an array stays whole: for formats in which one array is one run."""
        return self._values(Any)

    def _values(self, shape: Any) -> Iterator[Any]:
        """Arrays as they are, other values as `shape`."""
        with self._open() as (stream, encoding):
            lines = self._content(_utf8_lines(stream, encoding))
            first = True
            for self.line, line in lines:
                self.raw = None
                try:
                    value = jsontext.loads(line) if _ARRAY.match(line) else jsontext.loads_as(line, shape)
                except msgspec.ValidationError:
                    raise
                except ValueError as error:
                    if first:
                        for value in self._documents([(self.line, line), *lines]):
                            yield value if isinstance(value, list) else jsontext.convert(value, shape)
                    elif next(lines, None) is None and _is_torn(line):
                        self.warn("the last line is torn and was left out")
                    else:
                        raise self.error(f"not valid JSON: {_cause(error)}") from None
                    return
                first, self.raw = False, None if isinstance(value, list) else line
                yield value

    def _content(self, lines: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
        """The numbered lines that hold something."""
        console, warned = self.is_console and not _INDENTED.match(self.head()), False
        for number, line in enumerate(lines, 1):
            if line.isspace() or not line:
                continue
            if not console or _RECORD.match(line):
                yield number, line
            elif not warned:
                warned = True
                self._warn(str(LogError(self.path, number, "passed over console output, here and wherever it recurs")))

    def _documents(self, lines: list[tuple[int, bytes]]) -> Iterator[Any]:
        """A file whose values span lines: one indented document, or several in a row."""
        data = b"".join([line for _, line in lines])
        try:
            value = msgspec.json.decode(data)
        except (ValueError, RecursionError, msgspec.DecodeError):
            yield from self._lenient_documents(data, lines)
        else:
            yield value

    def _lenient_documents(self, data: bytes, lines: list[tuple[int, bytes]]) -> Iterator[Any]:
        try:
            text = data.decode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            self.line = lines[data.count(b"\n", 0, error.start)][0]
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
            yield value

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], str]]:
        """The unpacked bytes, and their encoding."""
        try:
            with self.path.open("rb", buffering=_BUFFER_BYTES) as raw:
                packed = raw.read(2) == b"\x1f\x8b"
                raw.seek(0)
                with cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if packed else raw as stream:
                    encoding = json.detect_encoding(stream.read(4))
                    stream.seek(0)
                    yield stream, encoding
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise self.error(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def quietly(path: Path) -> LogFile:
    """For a look ahead: the reading proper gives the warnings."""
    return LogFile(path, lambda warning: None)


def _utf8_lines(stream: IO[bytes], encoding: str) -> Iterator[bytes]:
    """Files joined with `cat` have a BOM at the start of each."""
    if encoding.startswith("utf-8"):
        for line in stream:
            yield line.removeprefix(codecs.BOM_UTF8)
    else:
        with io.TextIOWrapper(stream, encoding, "surrogatepass", newline="\n") as text:
            for decoded in text:
                yield decoded.removeprefix("\ufeff").encode(errors="surrogatepass")


def _is_torn(line: bytes) -> bool:
    """Whether invalid JSON only stops too early, as opposed to a whole line with a mistake in it."""
    line = line.rstrip()
    if not line.endswith((b"}", b"]")):
        return True
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        return error.pos >= len(error.doc) or error.msg.startswith("Unterminated string")
    except (ValueError, RecursionError):
        pass
    return False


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
