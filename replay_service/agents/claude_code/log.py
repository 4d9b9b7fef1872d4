"""Claude Code's session files: their lines, sorted into conversations and merged into calls."""

from collections.abc import Hashable, Iterator
from typing import Any

from replay_service.agents.claude_code.context import ClaudeContext, LineGroup, Requests
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig
from replay_service.dialects.base import objects
from replay_service.files.records import LogFile
from replay_service.trajectory import Trajectory


class _Thread:
    """One conversation, in file order. Parallel results fork the parent chain, so a walk from its leaf loses some."""

    def __init__(self) -> None:
        self.steps: list[LineGroup] = []
        self._replies: dict[Hashable, LineGroup] = {}
        self._prompt_after: dict[str, int] = {}

    def take(self, number: int | None, line: dict[str, Any]) -> None:
        step = LineGroup(number, [line])
        if line.get("type") == "assistant":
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


def _is_prompt(line: dict[str, Any]) -> bool:
    if line.get("type") != "user" or line.get("isMeta"):
        return False
    message = line["message"]
    blocks = [] if isinstance(message.get("content"), str) else objects(message, "content")
    return not any(block.get("type") == "tool_result" for block in blocks)


def _threads(file: LogFile, requests: Requests) -> list[_Thread]:
    """Early releases write sub-agents into the file of their session."""
    threads: list[_Thread] = []
    thread_of: dict[Hashable, _Thread] = {}
    newest: dict[Hashable, _Thread] = {}
    seen = set()
    for line in file.records():
        requests.take(line)
        if "uuid" not in line or "parentUuid" not in line or (line.get("sessionId"), line["uuid"]) in seen:
            continue
        seen.add((line.get("sessionId"), line["uuid"]))
        speaker = bool(line.get("isSidechain")), line.get("agentId")
        parent = line["parentUuid"] or line.get("logicalParentUuid")
        thread = thread_of.get((speaker, parent))
        if thread is None and (parent or line.get("subtype") == "compact_boundary"):
            thread = newest.get((speaker, line.get("sessionId")))
        if thread is None:
            threads.append(thread := _Thread())
        thread_of[speaker, line["uuid"]] = newest[speaker, line.get("sessionId")] = thread
        thread.take(file.line, line)
    return threads


def _read(file: LogFile) -> Iterator[Trajectory]:
    requests = Requests()
    for thread in _threads(file, requests):
        context = ClaudeContext(requests)
        context.play(thread.steps, file)
        if turns := context.transcript.turns:
            first, last = thread.steps[0].lines[0], thread.steps[-1].lines[0]
            session, parent = last.get("sessionId"), None
            if first.get("isSidechain"):
                session, parent = f"{session}/{first.get('agentId') or first['uuid']}", session
            yield Trajectory(turns, None, None, context.model, "claude-code", None, session, parent, context.trailing)


def _recognises(record: dict[str, Any]) -> bool:
    # Qwen Code has the same three fields, and Gemini's `parts` in its messages.
    return record.keys() >= {"uuid", "parentUuid", "sessionId"} and dig(record, "message", "parts") is None


READER = Reader(
    name="claude-code",
    recognises=_recognises,
    read=_read,
    marks=rb'"type"\s*:\s*"file-history-snapshot"|"(parentUuid|leafUuid|sessionId)"\s*:',
    after_preamble=True,
)
