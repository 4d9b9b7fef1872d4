"""Whether each tool call succeeded, in the recording and now."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from replay_service.trajectory import Message, ToolCall

_CODE = r"(-?\d{1,10})"
_LEADING_CODE = re.compile(
    r"(?:returncode:\s*"  # benchmaker's sandbox bridge
    r'|\s*\{\s*"returncode":\s*|\s*(?:<exception>[\s\S]{0,2000}?</exception>\s*)?<returncode>'  # mini-swe-agent
    r"|(?:(?:Chunk ID|Wall time): .*\n){0,2}(?:Process exited with code |(?:Output:\n)?Exit code: ))" + _CODE  # Codex
)
_PI_ENDING = re.compile(rf"(?:\A|\n)Command (?:exited with code {_CODE}|timed out after [\d.]+ seconds|aborted)\Z")
_OTHER_ENDING = re.compile(
    rf'(?:\[Command finished with exit code |"metadata":\s*\{{"exit_code":\s*){_CODE}[^\n]*\s*\Z'  # OpenHands, Codex
)
_FLAGGED_CODE = re.compile(rf"(?:Error: )?Exit code {_CODE}")  # Claude Code
_FAILED = re.compile(r"apply_patch verification failed|Validation failed for tool|Tool \S+ not found")
_FILE_TOOLS = frozenset({"read", "edit", "write", "ls", "grep", "find", "glob", "view", "read_file"})
_FILE_TOOL_FAILED = re.compile(
    r"E[A-Z]{3,11}: |Could not (?:edit|find) |Found \d+ occurrences|No changes made|(?:File|Path) not found"
    r"|Offset \d+ is beyond|edits\[\d|Operation aborted|(?:read|edit|write): (?:cannot|failed|write-back|no edits)"
    r"|edit \d+: "
)
_FILE_TOOL_SUCCEEDED = re.compile(r"Successfully (?:replaced|wrote)|Applied \d|Wrote ")
_ENDING_CHARACTERS = 100


class Status(NamedTuple):
    ok: bool
    code: int | None = None

    def __str__(self) -> str:
        return f"exit {self.code}" if self.code is not None else "ok" if self.ok else "error"


_OK, _ERROR, _EXIT_0 = Status(True), Status(False), Status(True, 0)


class Comparison(NamedTuple):
    """One tool result, then and now. A status of None is unknown."""

    call: ToolCall | None  # None where the command sits in the reply's text
    recorded: Message
    observed: Message
    recorded_status: Status | None
    observed_status: Status | None

    @property
    def diverged(self) -> bool:
        then, now = self.recorded_status, self.observed_status
        if then is None or now is None or then == now or self.recorded.text == self.observed.text:
            return False
        return then.ok != now.ok or None not in (then.code, now.code)


def compare(
    calls: Sequence[ToolCall], recorded: Sequence[Message], observed: Sequence[Message], agent: str | None
) -> list[Comparison]:
    """Pair the results of `calls` by id, or for a text-mode agent the user messages that carry the output."""
    if not calls:
        then, now = (next((m for m in tail if m.role == "user"), None) for tail in (recorded, observed))
        return [_comparison(None, then, now, agent)] if then and now else []
    comparisons, unpaired_then, unpaired_now = [], list(recorded), list(observed)
    for call in calls:
        then, now = _take_result(unpaired_then, call.id), _take_result(unpaired_now, call.id)
        if then and now:
            comparisons.append(_comparison(call, then, now, agent))
    return comparisons


def _take_result(messages: list[Message], call_id: str) -> Message | None:
    for index, message in enumerate(messages):
        if message.call_id == call_id:
            return messages.pop(index)
    return None


def _comparison(call: ToolCall | None, recorded: Message, observed: Message, agent: str | None) -> Comparison:
    tool = call.name.lower() if call else ""
    then, now = _stated(recorded, tool, agent), _stated(observed, tool, agent)
    # Some agents say only when a call failed. Silence then means success, but only if
    # the recorded failure is one that would have shown in a request.
    visible = then is not None or not recorded.text
    if then is None and recorded.exit_code is not None:
        then = Status(recorded.exit_code == 0, recorded.exit_code)
    if then is None and recorded.is_error is not None:
        then = _ERROR if recorded.is_error else _OK
    if now is None and observed.is_error is not None:
        if observed.is_error or visible or recorded.is_error is not None:
            now = _ERROR if observed.is_error else _OK
    elif agent == "pi" and tool in ("bash", "read"):
        success = _EXIT_0 if tool == "bash" else _OK
        then = then or (success if recorded.text else None)
        now = now or (success if visible or (then and then.ok) else None)
    elif _PI_ENDING.search(recorded.text[-_ENDING_CHARACTERS:]):
        now = now or _EXIT_0
    elif then is None and recorded.text and _PI_ENDING.search(observed.text[-_ENDING_CHARACTERS:]):
        then = _EXIT_0
    return Comparison(call, recorded, observed, then, now)


def _stated(result: Message, tool: str, agent: str | None) -> Status | None:
    """The status that a result's text states."""
    text = result.text
    if not text:
        return None
    if result.is_error and (found := _FLAGGED_CODE.match(text)):
        return Status(False, int(found[1]))
    if agent == "claude-code" and result.is_error is not None:
        return None  # its text is the tool's own output, whatever that looks like
    if tool in _FILE_TOOLS:
        failed = _FILE_TOOL_FAILED.match(text) or _FAILED.match(text)
        return _ERROR if failed else _OK if _FILE_TOOL_SUCCEEDED.match(text) else None
    ending = text[-_ENDING_CHARACTERS:]
    if found := _LEADING_CODE.match(text) or _PI_ENDING.search(ending) or _OTHER_ENDING.search(ending):
        return _ERROR if found[1] is None else Status(int(found[1]) == 0, int(found[1]))
    return _ERROR if _FAILED.match(text) else None
