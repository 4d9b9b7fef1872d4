"""Codex."""

import re
from collections.abc import Mapping

from replay_service import jsontext
from replay_service.agents.codex import log, tools
from replay_service.agents.codex.lines import AGENTS_FILE, INJECTED_TAGS
from replay_service.agents.common.values import dig
from replay_service.agents.profile import ENDING_CHARACTERS, EXIT_CODE, FAILED, Profile, ToolStatus
from replay_service.trajectory import Message

_LEADING_CODE = re.compile(
    rf"(?:(?:Chunk ID|Wall time): .*\n){{0,2}}(?:Process exited with code |(?:Output:\n)?Exit code: ){EXIT_CODE}"
)
_CLOSING_CODE = re.compile(rf'"metadata":\s*\{{"exit_code":\s*{EXIT_CODE}[^\n]*\s*\Z')
_PRINTED_CODE = re.compile(rf'\{{"chunk_id":"\w+","wall_time_seconds":[\d.e-]+,"exit_code":{EXIT_CODE}')


def _status(result: Message, tool: str) -> ToolStatus | None:
    if found := _LEADING_CODE.match(result.text) or _CLOSING_CODE.search(result.text[-ENDING_CHARACTERS:]):
        return ToolStatus.of_exit(found[1])
    if result.text.startswith(("apply_patch verification failed", "Script failed\n")):
        return FAILED
    # Of the commands whose results a script has printed, the first that failed.
    codes = _PRINTED_CODE.findall(result.text) if result.text.startswith("Script completed\n") else []
    return ToolStatus.of_exit(next(filter(int, codes), 0)) if codes else None


def _without_agents_file(text: str) -> str:
    return text.rpartition("</INSTRUCTIONS>")[2] if text.startswith(AGENTS_FILE) else text


def _is_compaction(headers: Mapping[str, str]) -> bool:
    try:
        metadata = headers.get("x-codex-turn-metadata")
        return metadata is not None and dig(jsontext.loads(metadata), "request_kind") == "compaction"
    except ValueError:
        return False


PROFILE = Profile(
    name="codex",
    readers=(log.READER,),
    user_agents=("codex",),
    session_headers=("session-id",),
    telemetry_routes=(r".*/analytics-events/events",),
    injected_tags=INJECTED_TAGS,
    unwrappers=(_without_agents_file,),
    volatile_lines=("Chunk ID: ", "Wall time:? ", r"- `r\d+` = `"),  # the last is a folder of skills
    volatile_text=(
        rf',"{log.CLIENT_FIELD}":\{{[^{{}}]*\}}',
        r'"chunk_id":"[0-9a-f]{6}","wall_time_seconds":[\d.e-]+',  # a command's result, as a script prints it
        r"<command_sessions>[^<]*</command_sessions>",  # which of its commands are running at that moment
    ),
    volatile_fields=(log.CLIENT_FIELD,),
    handles=(r"Process running with session ID (\d+)", r'"?\bsession_id\\?"?:\s*(\d+)'),
    compaction_marks=("Another language model started",),
    log_lacks=frozenset({"system"}),
    status_readers=(_status,),
    side_call_phrases=("handoff summary", "context checkpoint"),
    declares_side_call=_is_compaction,
    playing=tools.PLAYING,
)
