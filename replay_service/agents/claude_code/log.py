"""Claude Code's session files: their lines, sorted into conversations and merged into calls."""

from collections.abc import Hashable, Iterator
from typing import Any

from msgspec.structs import replace

from replay_service.agents.claude_code import sub_agents
from replay_service.agents.claude_code.context import ClaudeContext, LineGroup, Requests
from replay_service.agents.claude_code.damage import before_missing_call, meaning_of, reply_key
from replay_service.agents.common.lost_lines import LogLine, before_lost_reply, lines_of, worst_of
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig
from replay_service.dialects.base import objects
from replay_service.files.records import LogFile
from replay_service.trajectory import Trajectory


class SessionThread:
    """One conversation, in file order. Parallel results fork the parent chain, so a walk from its leaf loses some."""

    def __init__(self) -> None:
        self.lines: list[LogLine] = []
        self._prompt_after: dict[str, int] = {}

    def take(self, line: LogLine, file: LogFile) -> None:
        record = line.record
        if record.get("type") == "assistant":
            if dig(record, "message", "role") != "assistant" and not dig(record, "message", "content"):
                file.warn("this record is garbled and holds no reply, so it was left out")
                return
        elif _is_prompt(record) and (parent := record.get("parentUuid")):
            # A second prompt after one line: the user went back, and left what followed the first.
            position = self._prompt_after.setdefault(parent, len(self.lines))
            del self.lines[position:]
            self._prompt_after = {uuid: at for uuid, at in self._prompt_after.items() if at <= position}
        self.lines.append(line)

    @property
    def records(self) -> list[dict[str, Any]]:
        return [line.record for line in self.lines if not line.damage]

    @property
    def lacks_prompt(self) -> bool:
        kinds = (record.get("type") for record in self.records)
        return next((kind for kind in kinds if kind in ("user", "assistant")), None) == "assistant"

    def open_with(self, prompt: str) -> None:
        record = {"type": "user", "uuid": "", "message": {"role": "user", "content": prompt}}
        self.lines.insert(0, LogLine(self.lines[0].number, record))

    def _steps(self, file: LogFile) -> list[LineGroup]:
        steps: dict[Hashable, LineGroup] = {}
        for position, (number, record, damage) in enumerate(before_lost_reply(self.lines, meaning_of, file)):
            if not damage:
                key = reply_key(record) if record.get("type") == "assistant" else position
                steps.setdefault(key, LineGroup(number, [])).lines.append(record)
        return list(steps.values())

    def trajectory(self, requests: Requests, file: LogFile) -> Trajectory | None:
        context = ClaudeContext(requests)
        context.play(before_missing_call(self._steps(file), file), file)
        turns = context.transcript.turns
        return Trajectory(turns, model=context.model, agent="claude-code", trailing=context.trailing) if turns else None


def _is_prompt(line: dict[str, Any]) -> bool:
    if line.get("type") != "user" or line.get("isMeta"):
        return False
    message = line["message"]
    blocks = [] if isinstance(message.get("content"), str) else objects(message, "content")
    return not any(block.get("type") == "tool_result" for block in blocks)


def _threads(file: LogFile, requests: Requests) -> list[SessionThread]:
    """Early releases write sub-agents into the file of their session."""
    threads: list[SessionThread] = []
    thread_of: dict[Hashable, SessionThread] = {}
    newest: dict[Hashable, SessionThread] = {}
    seen = set()
    damaged: list[LogLine] = []  # those that may have been a reply or a prompt
    unplaced: dict[SessionThread, int] = {}  # for each thread, where in `damaged` those after its last line start
    for line in lines_of(file):
        record = line.record
        if line.damage:
            damaged += [line] if meaning_of(line).role not in ("result", "other") else []
            continue
        requests.take(record)
        if "uuid" not in record or "parentUuid" not in record or (record.get("sessionId"), record["uuid"]) in seen:
            continue
        seen.add((record.get("sessionId"), record["uuid"]))
        speaker = bool(record.get("isSidechain")), record.get("agentId")
        parent = record["parentUuid"] or record.get("logicalParentUuid")
        thread = thread_of.get((speaker, parent))
        lacks_parent = thread is None and bool(parent or record.get("subtype") == "compact_boundary")
        if lacks_parent:
            thread = newest.get((speaker, record.get("sessionId")))
        if thread is None:
            threads.append(thread := SessionThread())
        if lacks_parent and damaged:  # sound files also name parents that they do not hold
            thread.lines.append(worst_of(damaged))
        thread_of[speaker, record["uuid"]] = newest[speaker, record.get("sessionId")] = thread
        thread.take(line, file)
        unplaced[thread] = len(damaged)
    for thread, start in unplaced.items():
        thread.lines += damaged[start : start + 1]
    return threads


def _read(file: LogFile) -> Iterator[Trajectory]:
    requests = Requests()
    for thread in _threads(file, requests):
        if not (records := thread.records):
            continue
        first, last = records[0], records[-1]
        session, parent = last.get("sessionId"), None
        if first.get("isSidechain"):
            agent_id = first.get("agentId") or first["uuid"]
            if thread.lacks_prompt and (prompt := sub_agents.prompt_of(agent_id, str(session), file.path)):
                thread.open_with(prompt)
            session, parent = f"{session}/{agent_id}", session
        if run := thread.trajectory(requests, file):
            yield replace(run, session=session, parent_session=parent)


def _recognises(record: dict[str, Any]) -> bool:
    # Qwen Code has the same three fields, and Gemini's `parts` in its messages.
    return record.keys() >= {"uuid", "parentUuid", "sessionId"} and dig(record, "message", "parts") is None


READER = Reader(
    name="claude-code",
    recognises=_recognises,
    read=_read,
    marks=rb'"type"\s*:\s*"file-history-snapshot"|"(parentUuid|leafUuid|sessionId)"\s*:',
    after_preamble=True,
    one_record_a_line=True,
)
