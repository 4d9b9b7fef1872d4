"""OpenHands."""

import re
from pathlib import Path

from replay_service.agents.common.reader import Reader
from replay_service.agents.openhands import events
from replay_service.agents.profile import ENDING_CHARACTERS, EXIT_CODE, LoggedTrial, Neighbours, Profile, ToolStatus
from replay_service.trajectory import Message

_CLOSING_CODE = re.compile(rf"\[Command finished with exit code {EXIT_CODE}[^\n]*\s*\Z")


def _status(result: Message, tool: str) -> ToolStatus | None:
    return ToolStatus.of_exit(found[1]) if (found := _CLOSING_CODE.search(result.text[-ENDING_CHARACTERS:])) else None


def _whole_run(path: Path, reader: Reader, trial: LoggedTrial | None, neighbours: Neighbours) -> Path | None:
    """An evaluation also dumps each request to a file of its own, in a folder beside the log of all runs."""
    dumps = [folder for folder in path.parents if folder.name == "llm_completions"] if reader.single_requests else []
    return next((log for folder in dumps if (log := folder.with_name("output.jsonl")) in neighbours), None)


PROFILE = Profile(
    name="openhands",
    readers=(events.READER,),
    ignored_folders=("event_cache",),  # pages of a run, none of them whole
    better_log=_whole_run,
    injected_tags=("RUNTIME_INFORMATION",),
    volatile_lines=("Today's date is",),
    log_lacks=frozenset({"system", "output"}),
    output_starts=(r"EXECUTION RESULT of \[",),
    status_readers=(_status,),
)
