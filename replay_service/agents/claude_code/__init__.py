"""Claude Code."""

import re

from replay_service.agents.claude_code import log, stream
from replay_service.agents.profile import EXIT_CODE, Profile, ToolStatus
from replay_service.trajectory import Message

_FLAGGED_CODE = re.compile(rf"(?:Error: )?Exit code {EXIT_CODE}")


def _status(result: Message, tool: str) -> ToolStatus | None:
    """Unless the result is flagged, its text is the tool's own output, whatever that looks like."""
    return ToolStatus(False, int(found[1])) if result.is_error and (found := _FLAGGED_CODE.match(result.text)) else None


PROFILE = Profile(
    name="claude-code",
    readers=(log.READER, stream.READER),
    better_log=stream.better_log,
    user_agents=("claude-cli/",),
    session_headers=("x-claude-code-session-id",),
    telemetry_routes=(r"/api/event_logging/.+", r"/api/eval/sdk-\w+", "/api/claude_code/metrics"),
    injected_tags=(
        "system-reminder",
        "local-command-caveat",
        "local-command-stdout",
        "ide_opened_file",
        "ide_selection",
    ),
    volatile_lines=("x-anthropic-billing-header: ", " - Primary working directory: ", " - OS Version: "),
    volatile_text=(
        r"file-based memory at `[^`\n]*`",
        r"Note: /[^\n]{0,500}?/(?=[^/\n]{1,200} (?:changed on disk|was modified, either by))",
        r"The current month is \w+ \d{4}",
    ),
    handles=(
        r"(?:running in background with ID|agentId): (\w+)",
        r'"(?:task_id|bash_id|shell_id|resume)\\?":\s*\\?"(\w+)',
        r"(?:/tasks/|<task[-_]id>)(\w+)(?:\.output|</task)",
    ),
    compaction_marks=("This session is being continued from a previous conversation",),
    log_lacks=frozenset({"system"}),
    status_readers=(_status,),
)
