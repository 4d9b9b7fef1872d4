"""Claude Code."""

import re

from replay_service.agents.claude_code import log, stream, tools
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
        r"Today's date is \d{4}-\d\d-\d\d",
        r"The current month is \w+ \d{4}",
        r"duration_ms(?:: \d+|>\d+</duration_ms>)</usage>",  # of a sub-agent
    ),
    handles=(
        r"(/[\w./-]{0,200}/claude-\d+/[\w-]+/[0-9a-f-]{36})/tasks\b",  # the session's folder for output files
        # A background command
        r'(?:in background with ID: |stopped task: |/tasks/|<task-id>|"(?:task|shell)_id\\?": ?\\?")(b[0-9a-z]{8})\b',
        r"\b(a[0-9a-f]{16})\b",  # a sub-agent, and then its two short names
        r'"Resuming agent (a[0-9a-f]{6})"',
        r',"ref":"([0-9a-f]{6})"\}\}',
    ),
    compaction_marks=("This session is being continued from a previous conversation",),
    log_lacks=frozenset({"system"}),
    status_readers=(_status,),
    playing=tools.PLAYING,
)
