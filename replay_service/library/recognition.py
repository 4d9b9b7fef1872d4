"""Which reader a file's content calls for, and reading with it so that only a LogError can come out."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

from replay_service.agents import ANY_AGENT
from replay_service.agents.common.reader import Errored, Packed, Reader
from replay_service.files import recording
from replay_service.files.records import LogError, LogFile, quietly
from replay_service.trajectory import Trajectory

OWN_FORMAT = Reader(
    name=recording.FORMAT,
    recognises=lambda record: record.get("format") == recording.FORMAT,
    read=recording.read,
    marks=rb'"format"\s*:\s*"replay-service',
    validated=True,
)
READERS = (OWN_FORMAT, *ANY_AGENT.readers)
_AFTER_PREAMBLE = [reader for reader in READERS if reader.after_preamble]
_PREAMBLE_RECORDS = 1000
_LOG_SUFFIXES = (".json", ".jsonl", ".ndjson", *(suffix for reader in READERS for suffix in reader.suffixes))
_JSON_START = re.compile(rb'\s*(\[\s*)*\{\s*"')
_CONSOLE_LINE = re.compile(b"^(?:%b)" % b"|".join(r.console_line for r in READERS if r.console_line), re.MULTILINE)
_LOG_MARKS = re.compile(b"|".join(reader.marks for reader in READERS))


class NotALog(LogError):
    pass


def recognise(path: Path) -> Reader:
    """Raises NotALog, or a plain LogError for a file that looks like a log and is damaged."""
    file = quietly(path)
    try:
        head = file.head()
    except LogError as error:
        if file.suffix in _LOG_SUFFIXES or file.is_console:
            raise
        raise NotALog(path, None, error.cause) from None
    if not head.strip():
        raise NotALog(path, None, "the file is empty")
    if _JSON_START.match(head) or file.suffix in _LOG_SUFFIXES or (file.is_console and _CONSOLE_LINE.search(head)):
        try:
            if reader := _reader_of(file):
                return reader
        except LogError as error:
            if _LOG_MARKS.search(head):
                raise
            raise NotALog(path, error.line, error.cause) from None
    raise NotALog(path, None, "not a log in a known format")


def _reader_of(file: LogFile) -> Reader | None:
    for position, record in enumerate(islice(file.records(), _PREAMBLE_RECORDS)):
        if isinstance(record, list) and record:  # an array of runs, each a bare list
            record = record[0]
        for reader in _AFTER_PREAMBLE if position else READERS:
            if isinstance(record, dict) and reader.recognises(record):
                return reader
    return None


def read(reader: Reader, file: LogFile) -> Iterator[Trajectory | Errored | Packed]:
    try:
        for item in reader.read(file):
            if reader.validated or isinstance(item, Packed):
                yield item
            elif isinstance(item, Errored):
                yield Errored(_type_checked(item.trajectory), item.reason)
            else:
                yield _type_checked(item)
    except LogError:
        raise
    except Exception as error:  # readers index into foreign JSON freely, and any shape can come
        raise file.error(f"cannot be read as {reader.name}: {_cause(error)}") from error


def _type_checked(trajectory: Trajectory) -> Trajectory:
    return msgspec.convert(msgspec.to_builtins(trajectory), Trajectory)


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing"
    if isinstance(error, TypeError | AttributeError):
        return f"a value has the wrong type ({error})"
    return str(error) or type(error).__name__
