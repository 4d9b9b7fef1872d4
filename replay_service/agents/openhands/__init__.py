"""OpenHands."""

import re
from pathlib import Path

from replay_service.agents.common.reader import Reader
from replay_service.agents.common.requestlog import later_dump
from replay_service.agents.openhands import events, folder, summaries, tools
from replay_service.agents.profile import ENDING_CHARACTERS, EXIT_CODE, LoggedTrial, Neighbours, Profile, ToolStatus
from replay_service.trajectory import Message

_CLOSING_CODE = re.compile(rf"\[Command finished with exit code {EXIT_CODE}[^\n]*\s*\Z")


def _status(result: Message, tool: str) -> ToolStatus | None:
    return ToolStatus.of_exit(found[1]) if (found := _CLOSING_CODE.search(result.text[-ENDING_CHARACTERS:])) else None


def _whole_run(path: Path, reader: Reader, trial: LoggedTrial | None, neighbours: Neighbours) -> Path | None:
    """An evaluation also dumps each request to a file of its own, in a folder beside the log of all runs."""
    if reader is folder.READER:
        return folder.main_file(path, neighbours)
    dumps = [parent for parent in path.parents if parent.name == "llm_completions"] if reader.single_requests else []
    whole = next((log for dump in dumps if (log := dump.with_name("output.jsonl")) in neighbours), None)
    return whole or (later_dump(path, neighbours) if dumps else None)


PROFILE = Profile(
    name="openhands",
    readers=(folder.READER, events.READER),
    ignored_folders=("event_cache",),  # pages of a run, none of them whole
    better_log=_whole_run,
    session_headers=("x-litellm-session-id",),
    injected_tags=("RUNTIME_INFORMATION",),
    volatile_lines=("Today's date is",),
    log_lacks=frozenset({"system", "output"}),
    output_starts=(r"EXECUTION RESULT of \[",),
    quoted_output=(summaries.QUOTED_RESULT,),
    status_readers=(_status,),
    side_call_phrases=("maintaining a context-aware state summary", "titles for conversations with openhands"),
    playing=tools.PLAYING,
)
