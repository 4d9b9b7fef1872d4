"""Claude Code's session files: their lines, sorted into conversations and merged into calls."""

from collections.abc import Hashable, Iterator
from typing import Any

from msgspec.structs import replace

from replay_service.agents.claude_code import sub_agents
from replay_service.agents.claude_code.context import ClaudeContext, LineGroup, Requests
from replay_service.agents.claude_code.damage import before_damage
from replay_service.agents.common.lost_lines import records_with_gaps
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig
from replay_service.dialects.base import objects
from replay_service.files.records import LogFile
from replay_service.trajectory import Trajectory


class Thread:
    """One conversation, in file order. Parallel results fork the parent chain, so a walk from its leaf loses some."""

    def __init__(self) -> None:
        self.steps: list[LineGroup] = []
        self._replies: dict[Hashable, LineGroup] = {}
        self._prompt_after: dict[str, int] = {}

    def take(self, line: dict[str, Any], file: LogFile) -> None:
        step = LineGroup(file.line, [line])
        if line.get("type") == "assistant":
            if dig(line, "message", "role") != "assistant" and not dig(line, "message", "content"):
                file.warn("this record is garbled and holds no reply, so it was left out")
                return
            # One call is one line for each block, and tool results may come between them.
            call = line["message"].get("id") or line["uuid"], line.get("requestRef") or line.get("requestId")
            if (first := self._replies.setdefault(call, step)) is not step:
                first.lines.append(line)
                return
        elif _is_prompt(line) and (parent := line.get("parentUuid")):
            # A second prompt after one line: the user went back, and left what followed the first.
            position = self._prompt_after.setdefault(parent, len(self.steps))
            del self.steps[position:]
            self._prompt_after = {uuid: at for uuid, at in self._prompt_after.items() if at <= position}
        self.steps.append(step)

    @property
    def lacks_prompt(self) -> bool:
        kinds = (step.lines[0].get("type") for step in self.steps)
        return next((kind for kind in kinds if kind in ("user", "assistant")), None) == "assistant"

    def open_with(self, prompt: str) -> None:
        line = {"type": "user", "uuid": "", "message": {"role": "user", "content": prompt}}
        self.steps.insert(0, LineGroup(self.steps[0].number, [line]))

    def trajectory(self, requests: Requests, file: LogFile) -> Trajectory | None:
        context = ClaudeContext(requests)
        context.play(before_damage(self.steps, file), file)
        turns = context.transcript.turns
        return Trajectory(turns, model=context.model, agent="claude-code", trailing=context.trailing) if turns else None


def _is_prompt(line: dict[str, Any]) -> bool:
    if line.get("type") != "user" or line.get("isMeta"):
        return False
    message = line["message"]
    blocks = [] if isinstance(message.get("content"), str) else objects(message, "content")
    return not any(block.get("type") == "tool_result" for block in blocks)


def _threads(file: LogFile, requests: Requests) -> list[Thread]:
    """Early releases write sub-agents into the file of their session."""
    threads: list[Thread] = []
    thread_of: dict[Hashable, Thread] = {}
    newest: dict[Hashable, Thread] = {}
    seen = set()
    has_lost_lines = False
    for line, follows_gap in records_with_gaps(file):
        has_lost_lines = has_lost_lines or follows_gap
        requests.take(line)
        if "uuid" not in line or "parentUuid" not in line or (line.get("sessionId"), line["uuid"]) in seen:
            continue
        seen.add((line.get("sessionId"), line["uuid"]))
        speaker = bool(line.get("isSidechain")), line.get("agentId")
        parent = line["parentUuid"] or line.get("logicalParentUuid")
        thread = thread_of.get((speaker, parent))
        if thread is None and (parent or line.get("subtype") == "compact_boundary"):
            thread = newest.get((speaker, line.get("sessionId")))
            # Sound files also name parents that they do not hold.
            line["followsLostLine"] = has_lost_lines and bool(line["parentUuid"])
            has_lost_lines = False
        if thread is None:
            threads.append(thread := Thread())
        thread_of[speaker, line["uuid"]] = newest[speaker, line.get("sessionId")] = thread
        thread.take(line, file)
    return threads


def _read(file: LogFile) -> Iterator[Trajectory]:
    requests = Requests()
    for thread in _threads(file, requests):
        if not thread.steps:
            continue
        first, last = thread.steps[0].lines[0], thread.steps[-1].lines[0]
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
