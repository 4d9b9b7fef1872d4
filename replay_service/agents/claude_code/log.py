"""Claude Code's session files: their lines, sorted into conversations and merged into calls."""

from collections.abc import Hashable, Iterator
from typing import Any

from msgspec.structs import replace

from replay_service.agents.claude_code import sub_agents
from replay_service.agents.claude_code.context import ClaudeContext, LineGroup, Requests
from replay_service.agents.claude_code.damage import before_missing_call, meaning_of
from replay_service.agents.claude_code.replies import is_prompt, reply_starts
from replay_service.agents.common.branches import LineTree
from replay_service.agents.common.lost_lines import LogLine, before_lost_reply, lines_of
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig
from replay_service.files.records import LogFile
from replay_service.trajectory import Trajectory


class SessionThread(LineTree):
    """One conversation, with the branches that the user left."""

    def take(self, line: LogLine, file: LogFile) -> None:
        record = line.record
        is_garbled = dig(record, "message", "role") != "assistant" and not dig(record, "message", "content")
        if record.get("type") == "assistant" and is_garbled:
            file.warn("this record is garbled and holds no reply, so it was left out")
        else:
            self.add(line, _parent_of(record))

    @property
    def records(self) -> list[dict[str, Any]]:
        return [line.record for line in self.lines if not line.damage]

    @property
    def lacks_prompt(self) -> bool:
        kinds = (record.get("type") for record in self.records)
        return next((kind for kind in kinds if kind in ("user", "assistant")), None) == "assistant"

    def _steps(self, file: LogFile) -> list[LineGroup]:
        kept = self.branch(_steps_of(self.lines))
        lines, known = [self.lines[at] for at in kept], set(kept)
        for at, (file.line, record, _) in enumerate(self.lines):
            is_reply = record.get("type") == "assistant" and dig(record, "message", "model") != "<synthetic>"
            if is_reply and at not in known and self.parents[at] in known:  # going back leaves a prompt first
                file.warn("the session goes on from before this reply, so it and what hangs on it are left out")
        starts = dict(zip(map(id, lines), _steps_of(lines), strict=True))
        steps: dict[Hashable, LineGroup] = {}
        for line in before_lost_reply(lines, lambda line: meaning_of(line, starts[id(line)]), file):
            if not line.damage:
                key = starts[id(line)] if line.record.get("type") == "assistant" else object()
                steps.setdefault(key, LineGroup(line.number, [])).lines.append(line.record)
        return list(steps.values())

    def trajectory(self, requests: Requests, file: LogFile, prompt: str | None = None) -> Trajectory | None:
        """`prompt` is what another log says that it opened with."""
        opening = {"type": "user", "uuid": "", "message": {"role": "user", "content": prompt}}
        steps = [LineGroup(self.lines[0].number, [opening])] if prompt and self.lacks_prompt else []
        context = ClaudeContext(requests)
        context.play(before_missing_call(steps + self._steps(file), file), file)
        turns = context.transcript.turns
        return Trajectory(turns, model=context.model, agent="claude-code", trailing=context.trailing) if turns else None


def _parent_of(record: dict[str, Any]) -> Any:
    return record.get("parentUuid") or record.get("logicalParentUuid")


def _steps_of(lines: list[LogLine]) -> list[Hashable]:
    """For each line of a reply or a prompt, where that starts. Lines may pass over a summary, which still holds."""
    records = [{} if line.damage else line.record for line in lines]
    prompts = {at: at for at, record in enumerate(records) if is_prompt(record) and not record.get("isCompactSummary")}
    return list(map((prompts | reply_starts(records)).get, range(len(lines))))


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
        parent = _parent_of(record)
        thread = thread_of.get((speaker, parent))
        lacks_parent = thread is None and bool(parent or record.get("subtype") == "compact_boundary")
        if lacks_parent:
            thread = newest.get((speaker, record.get("sessionId")))
        if thread is None:
            threads.append(thread := SessionThread())
        if lacks_parent and damaged and parent not in thread:
            thread.add_lost(parent, damaged)
        thread_of[speaker, record["uuid"]] = newest[speaker, record.get("sessionId")] = thread
        thread.take(line, file)
        unplaced[thread] = len(damaged)
    for thread, start in unplaced.items():
        if damaged[start:]:
            thread.add(damaged[start])
    return threads


def _read(file: LogFile) -> Iterator[Trajectory]:
    requests = Requests()
    for thread in _threads(file, requests):
        if not (records := thread.records):
            continue
        first, last = records[0], records[-1]
        session, parent, prompt = last.get("sessionId"), None, None
        if first.get("isSidechain"):
            agent_id = first.get("agentId") or first["uuid"]
            prompt = sub_agents.prompt_of(agent_id, str(session), file.path) if thread.lacks_prompt else None
            session, parent = f"{session}/{agent_id}", session
        if run := thread.trajectory(requests, file, prompt):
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
