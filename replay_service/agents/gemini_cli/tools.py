"""Gemini CLI's tools, as actions. Qwen Code has most of them too."""

from replay_service.actions import Action, Edit, Read, Run, Start
from replay_service.agents.common import playing
from replay_service.agents.common.playing import Playing, Use


def _shell(use: Use) -> list[Action]:
    if use.flag("is_background"):
        return [Start(use.command, use.command, use.directory, seconds=0.2)]
    return [Run(use.command, use.directory, timeout=use.seconds("timeout", unit=0.001))]


def _read(use: Use) -> list[Action]:
    if use.get("start_line", "end_line") is None:
        return playing.read(use, first_line=0)
    first, last = int(use.get("start_line") or 1), use.get("end_line")
    return [Read(use.path, first, last and int(last) - first + 1)]


PLAYING = Playing(
    tools={
        "run_shell_command": _shell,
        "read_file": _read,
        "replace": lambda use: [Edit(use.path, playing.changes_in(use), "indentation")],
        **dict.fromkeys(("search_file_content", "grep_search"), playing.grep),
        **dict.fromkeys(("task", "agent", "invoke_agent", "codebase_investigator"), playing.delegate),
        **playing.without_effect("google_web_search", "write_todos", "save_memory", "update_topic", "exit_plan_mode"),
    },
    own_files=(r"/\.(?:gemini|qwen)/tmp/",),
    refusals=(
        r'(?:\{"error": ?")?(?:\[Operation Cancelled\]|Tool execution.* denied|params(?: must|/)|Tool ".*" not found)',
    ),
    failures=(r'\{"error":|Error|File not found|Could not |Failed to edit',),
    wrapping=(
        r"\AOutput too large\. Showing .*\n|\ATool output was too large[\s\S]*?Truncated part of the output:\n",
        r"\A<untrusted_context>\n|\n</untrusted_context>\s*\Z",
        r"\A(?:Command: [\s\S]*?\nDirectory: .*\n)?Output: (?:\(empty\))?(?=[\s\S]*\nProcess Group PGID: )",
        r"(?:\nError: \(none\))?(?:\n(?:Exit Code|Signal|Background PIDs): .*)*\nProcess Group PGID: .*\s*\Z",
        r"\A\s*IMPORTANT: The file content has been truncated[\s\S]*?--- FILE CONTENT \(truncated\) ---\n",
        r"\AShowing lines \d+-\d+ of .*\n\n---\n\n",
    ),
    cuts=(
        r"(?:\.\.\.)?\n\n---\n\.\.\. \[CONTENT TRUNCATED\] \.\.\.\n---\n\n(?:\.\.\.)?",
        r"\.\.\. \[(?:CONTENT TRUNCATED|truncated|[\d,]+ characters omitted)\](?: \.\.\.)?",
    ),
)
