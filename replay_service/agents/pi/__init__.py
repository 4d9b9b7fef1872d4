"""pi."""

import re

from replay_service.agents import benchmaker
from replay_service.agents.pi import duplicates, log, tools
from replay_service.agents.profile import ENDING_CHARACTERS, EXIT_CODE, FAILED, SUCCEEDED, Profile, ToolStatus
from replay_service.trajectory import Message

_FAILURE_ENDING = re.compile(
    rf"(?:\A|\n)Command (?:exited with code {EXIT_CODE}|timed out after [\d.]+ seconds|aborted)\Z"
)
_CALL_REFUSED = re.compile(r"Validation failed for tool|Tool \S+ not found")
_FILE_TOOLS = frozenset({"read", "edit", "write", "ls", "grep", "find", "glob", "view", "read_file"})
_FILE_TOOL_FAILED = re.compile(
    r"E[A-Z]{3,11}: |Could not (?:edit|find) |Found \d+ occurrences|No changes made|(?:File|Path) not found"
    r"|Offset \d+ is beyond|edits\[\d|Operation aborted|(?:read|edit|write): (?:cannot|failed|write-back|no edits)"
    r"|edit \d+: "
)
_FILE_TOOL_SUCCEEDED = re.compile(r"Successfully (?:replaced|wrote)|Applied \d|Wrote ")


def _status(result: Message, tool: str) -> ToolStatus | None:
    text = result.text
    if tool in _FILE_TOOLS:
        failed = _FILE_TOOL_FAILED.match(text) or _CALL_REFUSED.match(text)
        return FAILED if failed else SUCCEEDED if _FILE_TOOL_SUCCEEDED.match(text) else None
    if status := benchmaker.bridge_status(result, tool):
        return status
    if ending := _FAILURE_ENDING.search(text[-ENDING_CHARACTERS:]):
        return FAILED if ending[1] is None else ToolStatus.of_exit(ending[1])
    return FAILED if _CALL_REFUSED.match(text) else None


PROFILE = Profile(
    name="pi",
    readers=(log.READER,),
    better_log=duplicates.better_log,
    user_agents=("pi/",),
    volatile_lines=(
        "Current working directory:",
        "Current date(?: and time)?:",
        r"Attached image\(s\) from tool result:",
    ),
    volatile_text=(r"<cwd>\n.*\n</cwd>",),
    compaction_marks=("The conversation history before this point was compacted",),
    quoted_output=(r"\[Tool result\]:[\s\S]*?(?=\n\n\[(?:Assistant|User)|</conversation>|\Z)",),
    status_readers=(_status,),
    file_tools=_FILE_TOOLS,
    silent_success={"bash": ToolStatus.of_exit(0), "read": SUCCEEDED},
    failure_endings=(_FAILURE_ENDING.pattern,),
    side_call_phrases=("summari[sz]ation assistant",),
    transcript_marks=(r"(?:<conversation>|# conversation) \[user\]:", r"\[assistant(?: thinking| tool calls?)?\]:"),
    playing=tools.PLAYING,
)
