"""The JSON records of a file, however it was saved: JSONL, one document or an array, or Parquet's rows."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar, overload

import msgspec

from replay_service import jsontext
from replay_service.errors import UserError
from replay_service.files import salvage, unpacking
from replay_service.files.arrays import ArrayReader
from replay_service.files.parquet import ExtraMissing

T = TypeVar("T")

LONG_ARRAY_BYTES = 4 << 20  # a longer one is read item by item

_CONSOLE_SUFFIXES = (".log", ".txt")  # captured output, where a harness mixes stderr in
_ARRAY = re.compile(rb"\s*\[")
_ARRAY_OF_RECORDS = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*[{\[]")
_RECORD = re.compile(rb'\s*\[?\s*\{\s*"')
_INDENTED = re.compile(rb'\s*(\{\s*\n\s*"|\[\s*\n\s*[{\[]|\[\s*\{\s*\n|[{\[].*[,\[]\s*\n)')
_OPENS_DOCUMENT = re.compile(rb"\s*(\[|\{\s*$)")


class LogError(UserError):
    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(f"{path}:{line}: {cause}" if line else f"{path}: {cause}")
        self.line = line
        self.cause = cause


class BeyondReach(LogError):
    """The file may be sound, but it passes a limit or needs a package that is not installed."""


class LogFile:
    def __init__(self, path: Path, warn: Callable[[str], None], one_record_a_line: bool = False) -> None:
        self.path = path
        self.line: int | None = None  # of the record last handed out
        self.one_record_a_line = one_record_a_line  # a line that is not JSON then costs only itself
        self.damaged_lines: list[tuple[int, salvage.Damage]] = []  # those before the record last handed out
        self._warn = warn

    def error(self, cause: str) -> LogError:
        return LogError(self.path, self.line, cause)

    def warn(self, cause: str) -> None:
        self._warn(str(self.error(cause)))

    @property
    def plain_name(self) -> Path:
        """The file's name without the suffix of its compression."""
        name = Path(self.path.name)
        return Path(name.stem) if name.suffix.lower() in unpacking.SUFFIXES else name

    @property
    def suffix(self) -> str:
        return self.plain_name.suffix.lower()

    @property
    def is_console(self) -> bool:
        return self.suffix in _CONSOLE_SUFFIXES

    def head(self, size: int = 65536) -> bytes:
        """The first bytes, as UTF-8."""
        with self._open() as content:
            return content.head(size)

    @overload
    def records(self) -> Iterator[Any]: ...
    @overload
    def records(self, shape: type[T]) -> Iterator[T]: ...
    def records(self, shape: Any = Any) -> Iterator[Any]:
        """Each line's value, or each item of a file that is one array, validated against `shape`."""
        try:
            for value in self._values(shape):
                if isinstance(value, list | Iterator):
                    yield from (jsontext.convert(item, shape) for item in value)
                else:
                    yield value
        except msgspec.ValidationError as error:
            raise self.error(str(error)) from None

    def values(self) -> Iterator[Any]:
        """As `records`, but an array stays whole: for formats in which one array is one run.

        A long array comes as an iterator, which must be read to its end before the next value.
        """
        return self._values(Any)

    def _values(self, shape: Any) -> Iterator[Any]:
        """Arrays as they are, other values as `shape`."""
        with self._open() as content:
            if self._starts_long_array(content):
                yield from self._long_arrays(ArrayReader(content.stream, content.record_bytes))
                return
            lines = self._content(content.lines())
            first = True
            for self.line, line in lines:
                try:
                    value = jsontext.loads(line) if _ARRAY.match(line) else jsontext.loads_as(line, shape)
                except msgspec.ValidationError:
                    raise
                except ValueError as error:
                    if first and (not self.one_record_a_line or _OPENS_DOCUMENT.match(line)):
                        for value in self._documents(chain([(self.line, line)], lines), content.record_bytes):
                            yield value if isinstance(value, list) else jsontext.convert(value, shape)
                        return
                    if self.one_record_a_line and (line.endswith(b"\n") or not _is_torn(line)):
                        yield from (jsontext.convert(value, shape) for value in self._salvage(self.line, line, error))
                    elif not first and next(lines, None) is None and _is_torn(line):
                        self.warn("the last line is torn and was left out")
                        self.damaged_lines.append((self.line, salvage.damage_in(line.decode(errors="replace").strip())))
                    else:
                        raise self.error(f"not valid JSON: {_cause(error)}") from None
                else:
                    yield value
                first = False

    def _starts_long_array(self, content: unpacking.Unpacked) -> bool:
        """As opposed to a short file, or one with an array on each line."""
        if self.is_console or not content.encoding.startswith("utf-8") or not _ARRAY_OF_RECORDS.match(content.start):
            return False
        start = self.head(LONG_ARRAY_BYTES)
        return len(start) > LONG_ARRAY_BYTES - 8 and not start.partition(b"\n")[0].endswith((b"]", b"]\r"))

    def _long_arrays(self, reader: ArrayReader) -> Iterator[Iterator[Any]]:
        def with_lines(values: Iterator[T]) -> Iterator[T]:
            with self._explained():
                try:
                    for value in values:
                        self.line = reader.line
                        yield value
                except ValueError as error:
                    self.line = reader.line
                    raise self.error(f"not valid JSON: {_cause(error)}") from None

        return map(with_lines, with_lines(reader.arrays()))

    def _salvage(self, number: int, line: bytes, error: ValueError) -> Iterator[dict[str, Any]]:
        pieces = list(salvage.pieces_of(line))
        if not all(isinstance(piece, dict) for piece in pieces):  # else only line feeds are missing
            outcome = "only its whole records were kept" if len(pieces) > 1 else "it was left out"
            self.warn(f"the line is not valid JSON ({_cause(error)}), and {outcome}")
        for piece in pieces:
            if isinstance(piece, dict):
                yield piece
            else:
                self.damaged_lines.append((number, piece))

    def _content(self, lines: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
        """The numbered lines that hold something."""
        console, number, warned = self.is_console and not _INDENTED.match(self.head()), 0, False
        try:
            for number, line in enumerate(lines, 1):
                if line.isspace() or not line:
                    continue
                if not console or _RECORD.match(line):
                    yield number, line
                elif self.one_record_a_line and b'":' in line and line.rstrip().endswith(b"}"):
                    yield number, _after_console_output(line)
                elif not warned and b'{"' in line:
                    warned, cause = True, "passed over console output that may hide a record, here and where it recurs"
                    self._warn(str(LogError(self.path, number, cause)))
        except unpacking.RecordTooLarge:
            self.line = number + 1
            raise

    def _documents(self, lines: Iterator[tuple[int, bytes]], limit: int) -> Iterator[Any]:
        """A file whose values span lines: one indented document, or several in a row."""
        values = []
        with self._open() as content, suppress(ValueError, RecursionError):
            values.append(msgspec.json.decode(content.whole()))
        yield from values or self._lenient_documents(_joined(lines, limit))

    def _lenient_documents(self, data: bytearray) -> Iterator[Any]:
        try:
            text = data.decode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            self.line = data.count(b"\n", 0, error.start) + 1
            raise self.error(_cause(error)) from None
        decoder, position, line = json.JSONDecoder(), 0, 1
        while (start := salvage.next_start(text, position)) < len(text):
            self.line = line = line + text.count("\n", position, start)
            try:
                value, position = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                # A JSONL file whose first line is cut short fails only on its second.
                is_first_line = text.startswith('{"', start) and error.lineno == line + 1
                self.line = line if is_first_line else min(error.lineno, text.rstrip().count("\n") + 1)
                raise self.error(f"not valid JSON: {_cause(error)}") from None
            except (ValueError, RecursionError) as error:
                raise self.error(f"not valid JSON: {error}") from None
            line += text.count("\n", start, position)
            yield value

    @contextmanager
    def _open(self) -> Iterator[unpacking.Unpacked]:
        with self._explained(), unpacking.unpacked(self.path) as content:
            yield content

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns what can go wrong in reading into a LogError."""
        try:
            yield
        except unpacking.RecordTooLarge:
            cause = f"one record inflates to more than {unpacking.RECORD_BYTES >> 20} MiB, the limit in a packed file"
            raise BeyondReach(self.path, self.line, f"{cause}: if that is right, unpack the file") from None
        except MemoryError:
            raise BeyondReach(self.path, self.line, "a record does not fit in this process's memory") from None
        except ExtraMissing as error:
            raise BeyondReach(self.path, None, str(error)) from None
        except unpacking.ERRORS as error:
            raise self.error(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def quietly(path: Path, one_record_a_line: bool = False) -> LogFile:
    """For a look ahead: the reading proper gives the warnings."""
    return LogFile(path, lambda warning: None, one_record_a_line)


def _after_console_output(line: bytes) -> bytes:
    """The record that ends a line. If there is none, the line may be a record that lost its start."""
    record = line[max(line.find(b'{"'), 0) :]
    try:
        jsontext.loads(record)
    except ValueError:
        return line
    return record


def _joined(lines: Iterable[tuple[int, bytes]], limit: int) -> bytearray:
    """Each line keeps its number."""
    data, last = bytearray(), 0
    for number, line in lines:
        if len(data) + number - last - 1 + len(line) > limit:
            data.clear()
            raise unpacking.RecordTooLarge
        data += b"\n" * (number - last - 1)
        data += line
        last = number
    return data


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


def _cause(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "not UTF-8 text" if isinstance(error, UnicodeDecodeError) else str(error)
