"""Some releases leave a sub-agent's prompt out of its file. The file of its session holds it."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from replay_service.agents.common.values import dig
from replay_service.files.records import LogError, quietly


def prompt_of(agent_id: str, session: str, log: Path) -> str | None:
    """The session's file is beside `log`, or beside the folder `SESSION/subagents`."""
    log = log.resolve()
    nested = [folder.parent.parent for folder in log.parents if folder.name == "subagents"]
    try:
        files = [path for folder in (log.parent, *nested[:1]) for path in sorted(folder.glob("*.jsonl*"))]
        named = [path for path in files if path.name.partition(".")[0] == session]
        files = named or [path for path in files if not path.name.startswith("agent-")]
        return _prompts_in(tuple((path, path.stat().st_mtime_ns) for path in files)).get((session, agent_id))
    except OSError:
        return None


@lru_cache(maxsize=64)
def _prompts_in(files: tuple[tuple[Path, int], ...]) -> dict[tuple[str, str], str]:
    """By session and agent id. Each file comes with its time of change, so that an old answer is not used again."""
    prompts: dict[tuple[str, str], str] = {}
    for path, _ in files:
        by_call: dict[str, Any] = {}
        try:
            for line in quietly(path, one_record_a_line=True).records():
                content = dig(line, "message", "content")
                blocks = content if isinstance(content, list) else []
                by_call |= {str(dig(block, "id")): dig(block, "input", "prompt") for block in blocks}
                report = dig(line, "toolUseResult") or dig(line, "data")  # the result, or a line of progress
                call = dig(blocks[0], "tool_use_id") if blocks else dig(line, "parentToolUseID")
                prompt = dig(report, "prompt") or by_call.get(str(call))
                if dig(report, "agentId") and isinstance(prompt, str):
                    prompts.setdefault((str(line.get("sessionId")), str(report["agentId"])), prompt)
        except LogError:
            continue  # it reports itself when its turn comes
    return prompts
