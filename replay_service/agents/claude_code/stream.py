"""What `claude -p --output-format stream-json --verbose` prints. It holds less than the session's own file."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replay_service.agents.claude_code import log
from replay_service.agents.claude_code.context import Requests
from replay_service.agents.claude_code.damage import meaning_of
from replay_service.agents.claude_code.replies import blocks_in
from replay_service.agents.common.lost_lines import LogLine, lines_of
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig
from replay_service.agents.profile import LoggedTrial, Neighbours
from replay_service.files.records import LogError, LogFile, quietly
from replay_service.trajectory import Trajectory

_KINDS = ("user", "assistant", "result")
_SESSION = re.compile(rb'"(?:sessionId|session_id)"\s*:\s*"([^"]+)"')


class _Stream:
    """The events of one session, as the lines of a session file."""

    def __init__(self, session: str | None) -> None:
        self.session = session
        # By the call that started each.
        self.threads: defaultdict[str | None, log.SessionThread] = defaultdict(log.SessionThread)
        self._running: set[str | None] = {None}  # the threads that a damaged line may belong to
        self._seen: set[str] = set()
        self._streaming: dict[str | None, Any] = {}  # by thread, the id of the reply that is coming

    def take(self, line: LogLine, file: LogFile) -> None:
        event = line.record
        if line.damage:
            for call in self._running if meaning_of(line).role != "other" else ():
                self.threads[call].add(line)
            return
        call, uuid = event.get("parent_tool_use_id"), event.get("uuid") or f"line {len(self._seen)}"
        if uuid in self._seen:
            return
        self._seen.add(uuid)
        line = LogLine(line.number, {**event, "uuid": uuid, "isMeta": event.get("isSynthetic")})
        if event.get("type") == "stream_event":
            self._take_partial(event["event"], call)
        elif dig(event, "message", "role") or event.get("type") in _KINDS or event.get("subtype") == "compact_boundary":
            self.threads[call].take(line, file)
            self._running |= {call, *(block.get("id") for block in blocks_in(event) if dig(block, "input", "prompt"))}
            self._close_sub_agent(line, file)

    def _take_partial(self, event: dict[str, Any], call: str | None) -> None:
        """With `--include-partial-messages`. Only these events have a reply's final token count and stop reason."""
        if event.get("type") == "message_start":
            self._streaming[call] = dig(event, "message", "id")
        elif event.get("type") == "message_delta":
            for _, record, damage in reversed(self.threads[call].lines):
                if not damage and record["type"] == "assistant":
                    if (message := record["message"]).get("id") == self._streaming.get(call):
                        message["stop_reason"] = dig(event, "delta", "stop_reason")
                        message["usage"] = {**(message.get("usage") or {}), **(event.get("usage") or {})}
                    return

    def _close_sub_agent(self, line: LogLine, file: LogFile) -> None:
        """A sub-agent's closing reply is printed only as the result of the call that started it."""
        call = next((block.get("tool_use_id") for block in blocks_in(line.record)), None)
        report = dig(line.record, "tool_use_result", "content")
        if call and report and dig(line.record, "tool_use_result", "agentId"):
            self._running.discard(call)
            records = self.threads[call].records
            if not records or records[-1]["type"] != "assistant":
                reply = {
                    "type": "assistant",
                    "uuid": f"{call} report",
                    "message": {"role": "assistant", "content": report},
                }
                self.threads[call].take(LogLine(line.number, reply), file)

    def runs(self, file: LogFile) -> Iterator[Trajectory]:
        blocks = [block for thread in self.threads.values() for record in thread.records for block in blocks_in(record)]
        prompts = {block.get("id"): dig(block, "input", "prompt") for block in blocks}
        for call, thread in self.threads.items():
            if not thread.lines or (run := thread.trajectory(Requests(), file, call and prompts.get(call))) is None:
                continue
            run = replace(run, session=self.session)
            if call:
                file.line = thread.lines[0].number
                file.warn("a sub-agent's text and thinking may be missing from this output: its own file has them")
                turns = tuple(replace(turn, rebuilt=True) for turn in run.turns)
                yield replace(run, turns=turns, session=f"{self.session}/{call}", parent_session=self.session)
            else:
                yield replace(run, key=self.session or file.path.stem) if thread.lacks_prompt else run


def _read(file: LogFile) -> Iterator[Trajectory]:
    streams: dict[str | None, _Stream] = {}
    session = None
    early: list[LogLine] = []  # damaged lines before any session is named
    for line in lines_of(file):
        session = line.record.get("session_id") or session
        if line.damage and not streams:
            early.append(line)
            continue
        if session not in streams:
            streams[session] = _Stream(session)
        for taken in (*early, line):
            streams[session].take(taken, file)
        early = []
    for stream in streams.values():
        yield from stream.runs(file)


def _recognises(record: dict[str, Any]) -> bool:
    if record.get("type") == "system":
        return record.get("subtype") == "init" and record.keys() >= {"session_id", "tools"}
    return record.get("type") == "assistant" and record.keys() >= {"session_id", "parent_tool_use_id", "message"}


def better_log(path: Path, reader: Reader, trial: LoggedTrial | None, neighbours: Neighbours) -> Path | None:
    """Any other log of the session that holds the task, and all of these calls."""
    if reader is not READER or (session := _session_id(path)) is None:
        return None
    others = [other for other in neighbours.grouped(_session_id)[session] if neighbours.reader_of(other) is not READER]
    calls = _main_calls(path, neighbours) if others else None
    for other in others if calls is not None else ():
        if (theirs := _main_calls(other, neighbours)) is not None and theirs.issuperset(calls or ()):
            return other
    return None


def _main_calls(path: Path, neighbours: Neighbours) -> set[str] | None:
    runs = [run for run in neighbours.runs_in(path) if not run.parent_session]
    return {call.id for run in runs for turn in run.turns for call in turn.calls} if runs else None


def _session_id(path: Path) -> bytes | None:
    try:
        found = _SESSION.search(quietly(path).head())
    except LogError:
        return None
    return found[1] if found else None


READER = Reader(
    name="claude-code-stream",
    recognises=_recognises,
    read=_read,
    marks=rb'"subtype"\s*:\s*"init"',
    after_preamble=True,
    console_line=rb'\{"type":\s*"system",\s*"subtype":\s*"(?:init|hook_)',
    converted=True,
    one_record_a_line=True,
)
