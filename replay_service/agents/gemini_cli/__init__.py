"""Gemini CLI."""

import re

from replay_service.agents.gemini_cli import log, tools
from replay_service.agents.profile import EXIT_CODE, Profile, ToolStatus
from replay_service.trajectory import Message

_SHELL = "run_shell_command"
# The lines that close a shell result. Newer releases leave out an exit code of 0.
_CLOSING_LINES = re.compile(
    rf"(?:\nExit Code: {EXIT_CODE})?(?:\n(?:Signal|Background PIDs): .*)*\nProcess Group PGID: .*"
    r"(?:\n</untrusted_context>)?\s*\Z"
)
_CLOSING_CHARACTERS = 300


def shell_status(result: Message, tool: str) -> ToolStatus | None:
    ending = result.text[-_CLOSING_CHARACTERS:]
    if tool != _SHELL or not (found := _CLOSING_LINES.search(ending)):
        return None
    if found[1] is None and ("\nSignal: " in found[0] or "\nExit Code: (none)" in ending):
        return ToolStatus(ok=False)
    return ToolStatus.of_exit(found[1] or 0)


PROCESS_GROUP_LINE = "Process Group PGID: "

PROFILE = Profile(
    name=log.NAME,
    readers=(log.READER,),
    user_agents=("GeminiCLI",),
    injected_tags=("session_context", "hook_context"),
    volatile_lines=(PROCESS_GROUP_LINE,),
    opening_marks=(r"<session_context>\s*This is the Gemini CLI",),
    compaction_marks=("<state_snapshot>",),
    log_lacks=frozenset({"system"}),
    status_readers=(shell_status,),
    side_call_phrases=(
        "specialized task routing ai",
        "responsible for distilling chat history",
        r"generate (?:the|a new) <state_snapshot>",
        r"analyze \*only\* the content and structure of your immediately preceding response",
    ),
    playing=tools.PLAYING,
)
