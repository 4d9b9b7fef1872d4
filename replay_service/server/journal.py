"""Writes the journal from a thread, so that no token waits for the disk."""

import asyncio
import logging
import os
import queue
import re
import socket
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import FileIO
from itertools import zip_longest
from pathlib import Path

from replay_service import jsontext
from replay_service.agents import NO_AGENT
from replay_service.agents.common.commands import command_of
from replay_service.agents.profile import Profile
from replay_service.errors import UserError
from replay_service.files import journal
from replay_service.identity import mask_of
from replay_service.library.cues import Kind
from replay_service.matching.outcome import Outcome
from replay_service.matching.status import Comparison
from replay_service.secrets import Secrets
from replay_service.trajectory import OTHER_API

log = logging.getLogger(__name__)

_MOST_WAITING = 20_000
_BATCH_SECONDS = 0.1  # waking for each call would take the interpreter from the event loop each time
_EXCERPT_CHARACTERS = 400
_LONGEST_NAME = 1000
_MASK = mask_of()


def check_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create the journal folder {folder}: {error.strerror}") from None
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(journal.HEADER)
    except OSError as error:
        raise UserError(f"cannot write to the journal folder {folder}: {error.strerror}") from None


def entry_for(outcome: Outcome, run: str | None, api: str, started: float, secrets: Secrets) -> journal.JournalCall:
    entry, cue = outcome.recording, outcome.cue
    profile = entry.profile if entry else NO_AGENT
    # The matcher knows what the log lacks and what to ignore. It does not compare past the recording's end.
    may_differ = "output" in outcome.drift or outcome.miss == "exhausted"
    asks_aside = bool(cue and cue.kind & Kind.SIDE)  # then its user message is no command's output
    results = [result for result in outcome.results() if result.call or not asks_aside]
    return journal.JournalCall(
        run=run and secrets.only_keys.removed(run)[:_LONGEST_NAME],
        instance=outcome.key,
        attempt=entry.attempt if entry and entry.attempt >= 0 else None,
        turn=outcome.turn,
        api=api,
        outcome=outcome.name,
        reason=outcome.miss or outcome.divergence,
        cause=outcome.cause or None,
        recording=entry.id if entry else None,
        recorded_turns=entry.turns if entry else None,
        side=api == OTHER_API or bool((entry and entry.is_sub_agent) or (cue and cue.kind & Kind.SIDE)),
        started=started,
        results=[_tool_result(result, profile, may_differ, secrets) for result in results],
        drift=list(outcome.drift),
    )


def _tool_result(result: Comparison, profile: Profile, may_differ: bool, secrets: Secrets) -> journal.ToolResult:
    then, now = (None if status is None else str(status) for status in (result.recorded_status, result.observed_status))
    entry = journal.ToolResult(
        secrets.only_keys.removed(result.call.name) if result.call else None, then, now, result.diverged
    )
    entry.command = _excerpt(secrets.removed(command_of(result.call, result.reply_text, profile)), 0)
    if result.diverged or (may_differ and result.recorded.text != result.observed.text):
        recorded, observed = (secrets.removed(profile.own_text(m.text)) for m in (result.recorded, result.observed))
        starts = _first_difference(recorded, observed, profile)
        entry.output_changed = may_differ and starts is not None
        if entry.diverged or entry.output_changed:
            entry.recorded, entry.observed = (
                _excerpt(text, start - _EXCERPT_CHARACTERS // 4)
                for text, start in zip((recorded, observed), starts or (0, 0), strict=True)
            )
    return entry


def _first_difference(first: str, second: str, profile: Profile) -> tuple[int, int] | None:
    """Where each text has it, if they differ in more than white space and what changes from run to run."""
    for lines in zip_longest(_lines(first), _lines(second), fillvalue=(max(len(first), len(second)), "")):
        (first_start, ours), (second_start, theirs) = lines
        if ours != theirs and _loose(ours, profile) != _loose(theirs, profile):
            shared = len(os.path.commonprefix([ours, theirs]))  # noqa: RUF071
            return first_start + shared, second_start + shared
    return None


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return ((line.start(), line[0]) for line in re.finditer(r"\S.*", text))


def _loose(line: str, profile: Profile) -> list[str]:
    return _MASK(profile.without_volatile(line)).split()


def _excerpt(text: str, start: int) -> str:
    """The end stays too, where many agents put the exit code."""
    if len(text) <= _EXCERPT_CHARACTERS:
        return text
    start, quarter = max(0, min(start, len(text) - _EXCERPT_CHARACTERS)), _EXCERPT_CHARACTERS // 4
    lead = "…" if start else ""
    if start + _EXCERPT_CHARACTERS >= len(text):
        return lead + text[start:]
    return f"{lead}{text[start : start + 3 * quarter]}…{text[-quarter:]}"


class Journal:
    def __init__(self, folder: Path, count_dropped: Callable[[int], None]) -> None:
        name = journal.FILE_PATTERN.replace("*", f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:8]}")
        self._path = folder / name
        self._file: FileIO | None = None
        with suppress(OSError):  # the disk has filled since the start. This worker serves, and counts what it drops
            self._append(b"")
        self._count_dropped = count_dropped
        self._waiting: queue.Queue[journal.JournalCall] = queue.Queue(_MOST_WAITING)
        self._refused = 0  # written by the event loop alone
        self._refusals_seen = 0
        self._missing = 0
        self._writing = threading.RLock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write_until_closed, name="journal", daemon=True)
        self._thread.start()

    def add(self, call: journal.JournalCall) -> None:
        try:
            self._waiting.put_nowait(call)
        except queue.Full:
            self._refused += 1

    async def flush(self) -> None:
        await asyncio.sleep(0)  # a reply whose last token has just gone out is added in the next pass of the loop
        await asyncio.to_thread(self._write_waiting)

    def close(self) -> None:
        self._closing.set()
        if self._thread is not threading.current_thread():  # the collector can free an app in any thread
            self._thread.join()
        self._write_waiting()
        if self._file:
            self._file.close()

    def _write_until_closed(self) -> None:
        while not self._closing.wait(_BATCH_SECONDS):
            self._write_waiting()

    def _write_waiting(self) -> None:
        with self._writing:
            lines = [journal.JournalLine(call=self._waiting.get_nowait()) for _ in range(self._waiting.qsize())]
            refused, calls = self._refused - self._refusals_seen, len(lines)
            self._refusals_seen += refused
            self._drop(refused, "its disk is too slow")
            if self._missing:
                lines.append(journal.JournalLine(dropped=self._missing))
            try:
                if lines:
                    self._append(b"".join(jsontext.dumps_struct(line) + b"\n" for line in lines))
                self._missing = 0
            except OSError as error:
                self._drop(calls, error.strerror)

    def _append(self, data: bytes) -> None:
        """All of it, or none."""
        file = self._file = self._file or self._path.open("xb", buffering=0)
        size = file.tell()
        data = data if size else journal.HEADER + data
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(file.seek(size))
            raise

    def _drop(self, calls: int, cause: str | None) -> None:
        if calls:
            self._missing += calls
            self._count_dropped(calls)
            log.error("%d calls were left out of the journal: %s", calls, cause)
