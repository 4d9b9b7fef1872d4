"""What a reader of one log format is."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from replay_service.files.records import LogFile
from replay_service.trajectory import Trajectory


@dataclass(frozen=True)
class Errored:
    """A rollout that its harness marks as failed to run."""

    trajectory: Trajectory
    reason: str


@dataclass(frozen=True, kw_only=True)
class Reader:
    name: str
    recognises: Callable[[dict[str, Any]], bool]  # given one of the file's first records
    read: Callable[[LogFile], Iterator[Trajectory | Errored]]
    marks: bytes  # a pattern that gives the format away in a file that cannot be parsed
    opening: bytes | None = None  # a pattern for a start that only its files have, which saves parsing them twice
    suffixes: tuple[str, ...] = ()  # its own, beside .json and .jsonl
    part_names: str | None = None  # a pattern for the ends of the paths of files that each hold only a part of a run
    validated: bool = False  # it checks every value's type itself
    after_preamble: bool = False  # other records may come before the first that it recognises
    console_line: bytes | None = None  # a pattern for a line of it, where a harness mixes stderr in
    converted: bool = False  # written from an agent's own log, which holds more
    one_record_a_line: bool = False  # an agent appends to it, so a line that is not JSON costs only that line
    single_requests: bool = False  # a file may hold just one request of a run


def rows_of(file: LogFile, field: str, is_item: Callable[[Any], bool]) -> Iterator[dict[str, Any]]:
    """Each run as an object with its items under `field`. A file may also hold bare lists, or one item a line."""
    loose = []
    for value in file.values():
        for row in _rows_in(value, is_item) if isinstance(value, list | Iterator) else [value]:
            if is_item(row):
                loose.append(row)
            else:
                yield {field: row} if isinstance(row, list) else row
    if loose:
        yield {field: loose}


def _rows_in(array: Iterable[Any], is_item: Callable[[Any], bool]) -> Iterable[Any]:
    """An array of items is one row. Any other holds rows."""
    rest = iter(array)
    first = list(islice(rest, 1))
    return chain(first, rest) if first and not is_item(first[0]) else [[*first, *rest]]
