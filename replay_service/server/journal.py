"""Writes the journal from a thread, so that no token waits for the disk."""

import asyncio
import logging
import os
import socket
import tempfile
import threading
import uuid
from collections import deque
from contextlib import suppress
from io import FileIO
from pathlib import Path

from replay_service import jsontext
from replay_service.agents.common.commands import command_of
from replay_service.agents.profile import Profile
from replay_service.errors import UserError
from replay_service.files import journal
from replay_service.identity import MASK
from replay_service.matching.explaining import shared_length
from replay_service.matching.outcome import Outcome, Texts
from replay_service.matching.status import ToolResult
from replay_service.secrets import Secrets
from replay_service.server.metrics import Metrics
from replay_service.trajectory import OTHER_API

log = logging.getLogger(__name__)

_MOST_WAITING = 20_000
_BATCH_SECONDS = 0.1  # waking for each call would take the interpreter from the event loop each time
_EXCERPT_CHARACTERS = 400
_LONGEST_NAME = 1000
_MOST_DIFFERENCES = 20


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


def note_loss(folder: Path, calls: int) -> None:
    """For a worker that was killed, and so could not say it itself."""
    try:
        _new_path(folder).write_bytes(
            journal.HEADER + jsontext.dumps_struct(journal.JournalLine(dropped=calls)) + b"\n"
        )
    except OSError as error:
        log.error("the journal cannot be told that calls are missing from it: %s", error.strerror)


def _new_path(folder: Path) -> Path:
    return folder / journal.FILE_PATTERN.replace("*", f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:8]}")


def entry_for(outcome: Outcome, run: str | None, api: str, started: float, secrets: Secrets) -> journal.JournalCall:
    recording, call = outcome.recording, outcome.call
    is_aside = bool(call and call.kind in ("side", "route"))  # then its user message is no command's output
    results = [result for result in outcome.results() if result.call or not is_aside]
    latest = call.turn - 1 if call else 0
    differences = [found for found in outcome.differences if found.kind != "output" or found.turn >= latest]
    changed = [found for found in differences if found.kind == "output"]
    nearest = outcome.explain(changed) if changed else None
    outputs = list(nearest.texts) if nearest else []
    return journal.JournalCall(
        run=run and run[:_LONGEST_NAME],
        instance=outcome.key,
        attempt=recording.attempt if recording and recording.attempt >= 0 else None,
        turn=outcome.turn,
        api=api,
        outcome=outcome.name,
        reason=outcome.miss or outcome.divergence,
        cause=outcome.cause or None,
        recording=recording.id if recording else None,
        recorded_turns=recording.turns if recording else None,
        side=api == OTHER_API or is_aside or bool(recording and recording.is_sub_agent),
        started=started,
        results=[_tool_result(result, recording.profile, outputs, secrets) for result in results] if recording else [],
        drift=list(outcome.drift),
        differences=[
            journal.JournalDifference(found.kind, found.turn, secrets.only_keys.removed(found.where)[:_LONGEST_NAME])
            for found in differences[:_MOST_DIFFERENCES]
        ],
    )


def _tool_result(result: ToolResult, profile: Profile, changed: list[Texts], secrets: Secrets) -> journal.JournalResult:
    then, now = (None if status is None else str(status) for status in (result.recorded_status, result.observed_status))
    entry = journal.JournalResult(
        secrets.only_keys.removed(result.call.name) if result.call else None, then, now, result.diverged
    )
    entry.command = _excerpt(secrets.removed(command_of(result.call, result.reply_text, profile)), 0)
    difference = next((texts for texts in changed if texts.difference.where == result.where), None)
    entry.output_changed = difference is not None
    if difference or result.diverged:
        # Where the texts first differ is known only for them as they were compared, so that line is looked for.
        sides = [secrets.removed(profile.own_text(message.text)) for message in (result.recorded, result.observed)]
        compared = (difference.recorded, difference.sent) if difference else sides
        entry.recorded, entry.observed = (
            _excerpt(text, _start_in(text, each, shared_length(*compared)) - _EXCERPT_CHARACTERS // 4)
            for text, each in zip(sides, compared, strict=True)
        )
    return entry


def _start_in(text: str, compared: str, position: int) -> int:
    """A position in the text as it was compared, in which dates and the like may be masked, as one in `text`."""
    if text[:position] == compared[:position]:
        return position
    line = compared[compared.rfind("\n", 0, position) + 1 :].partition("\n")[0]
    found = text.find(max(line.split(MASK), key=len))
    return found if found > 0 else position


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
    def __init__(self, folder: Path, metrics: Metrics) -> None:
        self._path = _new_path(folder)
        self._file: FileIO | None = None
        with suppress(OSError):  # the disk has filled since the start. This worker serves, and counts what it drops
            self._append(b"")
        self._metrics, self._is_busy = metrics, False
        self._waiting: deque[journal.JournalCall] = deque()
        self._refused = 0  # written by the event loop alone
        self._refusals_seen = 0
        self._missing = 0
        self._writing = threading.RLock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write_until_closed, name="journal", daemon=True)
        self._thread.start()

    def add(self, call: journal.JournalCall) -> None:
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append(call)
            self._metrics.count("journal_in")
        else:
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
            self._write_waiting(expects_more=bool(self._waiting))

    def _write_waiting(self, expects_more: bool = False) -> None:
        with self._writing:
            is_busy = expects_more or self._metrics.has_streams()
            lines = [journal.JournalLine(call=self._waiting.popleft()) for _ in range(len(self._waiting))]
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
            self._metrics.count("journal_out", amount=calls)
            self._mark(is_busy or bool(self._missing))

    def _mark(self, is_busy: bool) -> None:
        """If the whole service is killed, the mark stays, and tells the journal's readers."""
        if is_busy != self._is_busy:
            with suppress(OSError):
                mark = journal.busy_mark_of(self._path)
                mark.touch() if is_busy else mark.unlink(missing_ok=True)
                self._is_busy = is_busy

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
            self._metrics.count("journal_dropped", amount=calls)
            log.error("%d calls were left out of the journal: %s", calls, cause)
