"""Which reader a file's content calls for, and reading with it so that only a LogError can come out."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import msgspec

from replay_service.agents import ANY_AGENT
from replay_service.agents.common.reader import Errored, Reader
from replay_service.files import recording
from replay_service.files.records import BeyondReach, LogError, LogFile, quietly
from replay_service.trajectory import Trajectory

OWN_FORMAT = Reader(
    name=recording.FORMAT,
    recognises=lambda record: record.get("format") == recording.FORMAT,
    read=recording.read,
    marks=rb'"format"\s*:\s*"replay-service',
    validated=True,
)
READERS = (OWN_FORMAT, *ANY_AGENT.readers)
_OF_SESSIONS = [reader for reader in READERS if reader.one_record_a_line]
_BY_OPENING = [(re.compile(reader.opening), reader) for reader in READERS if reader.opening]
_BY_PATH = [(re.compile(f"/{reader.part_names}$"), reader) for reader in READERS if reader.part_names]
_PREAMBLE_RECORDS = 1000
_LOG_SUFFIXES = (
    ".json",
    ".jsonl",
    ".ndjson",
    ".parquet",
    *(suffix for reader in READERS for suffix in reader.suffixes),
)
_JSON_START = re.compile(rb'\s*(\[\s*)*\{\s*"')
_CONSOLE_LINE = re.compile(b"^(?:%b)" % b"|".join(r.console_line for r in READERS if r.console_line), re.MULTILINE)
_LOG_MARKS = re.compile(b"|".join(reader.marks for reader in READERS))
# What gives a conversation away, in any agent's format: a message of the model's, or a table of messages.
_CONVERSATION = re.compile(
    rb"""(?ix)
    "(?:role|type|author|sender|speaker|source|from|kind|say)\\?"\s*:\s*\\?"
        (?:assistant|model|ai|bot|gpt|agent_?message|ai_?message|api_req_started|tool[_-]?(?:use|call))\\?"
    | "(?:tool_?calls|tool_?uses|function_?call|assistant_?\w*message|choices|candidates)"\s*:\s*(?:\[\s*)?\{
    | \ASQLite\ format\ 3(?s:.*)CREATE\ TABLE\ \W?messages?\W
    """
)
_FOREIGN_NAMES = re.compile(r"\.aider\.chat\.history\.md|.+\.eval")  # aider's and Inspect's
_SEARCHED_BYTES = 1 << 20


class NotALog(LogError):
    pass


class UnknownForm(LogError):
    """It may well be a log, but not one of which we can read a single run: another agent's, for example."""


def recognise(path: Path) -> Reader:
    """Raises NotALog, UnknownForm, or another LogError for a file that looks like a log and is damaged."""
    file = quietly(path)
    try:
        head = file.head()
    except BeyondReach as error:
        raise UnknownForm(path, None, error.cause) from None
    except LogError as error:
        if file.suffix in _LOG_SUFFIXES or file.is_console:
            raise
        raise NotALog(path, None, error.cause) from None
    if not head or head.isspace():
        raise NotALog(path, None, "the file is empty")
    if reader := next((reader for opening, reader in _BY_OPENING if opening.match(head)), None):
        return reader
    is_json, is_named_as_log = _JSON_START.match(head), file.suffix in _LOG_SUFFIXES
    if is_json or is_named_as_log or (file.is_console and _CONSOLE_LINE.search(head)):
        try:
            if reader := _reader_of(file, READERS):
                return reader
        except LogError as error:
            is_too_large = isinstance(error, BeyondReach)
            if reader := next((reader for ending, reader in _BY_PATH if ending.search(f"/{path}")), None):
                return reader  # which judges the damage as it reads the whole run
            if not _LOG_MARKS.search(head):
                kind = UnknownForm if is_too_large or (is_json and is_named_as_log) else NotALog
                raise kind(path, error.line, error.cause) from None
            if not is_too_large and (reader := _reader_of(quietly(path, one_record_a_line=True), _OF_SESSIONS)):
                return reader
            raise
    is_data = is_json or is_named_as_log or head.startswith(b"SQLite") or (file.is_console and head.count(b'\n{"') > 1)
    if _FOREIGN_NAMES.fullmatch(path.name) or (is_data and _CONVERSATION.search(file.head(_SEARCHED_BYTES))):
        raise UnknownForm(path, None, "it looks like an agent's log, but is in no format that we read")
    raise NotALog(path, None, "not a log in a known format")


def _reader_of(file: LogFile, readers: Sequence[Reader]) -> Reader | None:
    after_preamble = [reader for reader in readers if reader.after_preamble]
    for position, record in enumerate(islice(file.records(), _PREAMBLE_RECORDS)):
        if isinstance(record, list) and record:  # an array of runs, each a bare list
            record = record[0]
        for reader in after_preamble if position else readers:
            if isinstance(record, dict) and reader.recognises(record):
                return reader
    return None


def read(reader: Reader, file: LogFile) -> Iterator[Trajectory | Errored]:
    file.one_record_a_line = reader.one_record_a_line
    is_its_format = reader.validated
    try:
        for item in reader.read(file):
            if reader.validated:
                yield item
            elif isinstance(item, Errored):
                yield Errored(_type_checked(item.trajectory), item.reason)
            else:
                yield _type_checked(item)
            is_its_format = True
    except LogError:
        raise
    except Exception as error:  # readers index into foreign JSON freely, and any shape can come
        kind = LogError if is_its_format else UnknownForm
        raise kind(file.path, file.line, f"cannot be read as {reader.name}: {_cause(error)}") from error


def _type_checked(trajectory: Trajectory) -> Trajectory:
    return msgspec.convert(msgspec.to_builtins(trajectory), Trajectory)


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing"
    if isinstance(error, TypeError | AttributeError):
        return f"a value has the wrong type ({error})"
    return str(error) or type(error).__name__
