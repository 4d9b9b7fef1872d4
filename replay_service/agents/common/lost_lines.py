"""Where a log with one record a line may have lost one."""

from collections.abc import Iterator
from typing import Any

from replay_service.files.records import LogFile


def records_with_gaps(file: LogFile) -> Iterator[tuple[Any, bool]]:
    """Each record, and whether a damaged line lies just before it. A blank line also counts, so this proves nothing."""
    previous, was_salvaged = None, False  # `previous` is set once the file has shown a whole line
    for record in file.records():
        number, is_whole = file.line or 0, file.raw is not None
        is_salvaged = previous is not None and not is_whole
        yield record, is_salvaged or was_salvaged or (previous is not None and number > previous + 1)
        previous, was_salvaged = number if is_whole or is_salvaged else None, is_salvaged
