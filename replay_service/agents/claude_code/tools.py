"""Claude Code's tools, as actions."""

import re

from replay_service.actions import Action, Edit, Feed, Run, Start
from replay_service.agents.common import playing
from replay_service.agents.common.playing import Playing, Use

# As the last command of a line, these exit with 1 for an answer, which it does not report as an error.
_ANSWERING = re.compile(r"(?:\A|[|;&\n])\s*(?:[ef]?grep|rg|find|diff|test|\[|git (?:diff|grep))\s[^|;&\n]*\Z")
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.|\d?>&\d""")


def _bash(use: Use) -> list[Action]:
    timeout = use.seconds("timeout", 120, unit=0.001)
    if handle := use.in_result(r"\ACommand [^\n]{0,200}?background[^\n]{0,20}?ID: (\w+)"):
        return [Start(handle, use.command, seconds=0 if use.flag("run_in_background") else timeout)]
    is_answering = _ANSWERING.search(_QUOTED.sub("_", use.command).strip())
    run = Run(use.command, "", "directory", timeout, timeout_code=143, harmless_code=1 if is_answering else 0)
    project = use.in_result(r"Shell cwd was reset to (/.*)\s*\Z")  # after a command has left it
    return [run, Run(":", project, "directory", reports=False)] if project else [run]


def _poll(use: Use) -> list[Action]:
    if "<task_type>local_agent" in use.result:
        return []
    has_ended = use.in_result(r"<status>(completed|failed)")
    return [Feed(use.text("task_id", "bash_id"), seconds=600 if has_ended else 0)]


def _read(use: Use) -> list[Action]:
    """It keeps a background command's output in a file of its own."""
    if found := re.search(r"/claude-\d+/.*/tasks/(b\w+)\.output\Z", use.path):
        return [Feed(found[1], reports=False)]
    return playing.read(use)


def _edit(use: Use) -> list[Action]:
    return [Edit(use.path, playing.changes_in(use), "typography", takes_newline=True)]


PLAYING = Playing(
    tools={
        "Bash": _bash,
        **dict.fromkeys(("TaskOutput", "BashOutput"), _poll),
        **dict.fromkeys(
            ("TaskStop", "KillShell", "KillBash"), lambda use: [Feed(use.text("task_id", "shell_id"), stops=True)]
        ),
        "Read": _read,
        "Write": playing.write,
        **dict.fromkeys(("Edit", "MultiEdit"), _edit),
        **dict.fromkeys(("Glob", "LS"), playing.list_files),
        "Grep": playing.grep,
        **dict.fromkeys(("Agent", "Task"), playing.delegate),
        **playing.without_effect("WebSearch", "WebFetch", "TodoWrite", "ToolSearch", "AskUserQuestion", "Skill"),
        **playing.without_effect("TaskCreate", "TaskUpdate", "TaskGet", "TaskList", "EnterPlanMode", "ExitPlanMode"),
    },
    start_up=playing.reading_start_files("-c"),
    own_files=(r"/\.claude/projects/.*/tool-results/",),
    refusals=(
        r"The user doesn't want to|Permission (?:to use|for this)|Claude requested permissions|\[Request interrupted",
        r"This (?:Bash )?command (?:requires|contains)|.{0,300} was blocked\. For security|Wasted call|File unchanged",
        r"<tool_use_error>(?:File has (?:not been read|been modified)|InputValidationError|Sibling tool|Cancelled"
        r"|Blocked|No changes to make|Error: No such tool)",
        r"File content \(.*\) exceeds maximum",
    ),
    wrapping=(
        r"\A(?:Error: )?Exit code -?\d+\n?",
        r"\A\(Bash completed with no output\)",
        r"\s*<system-reminder>[\s\S]*?</system-reminder>",
        r"\n?Shell cwd was reset to .*",
        r"\A<persisted-output>[\s\S]*?Preview \(.*\):\n",
    ),
    cuts=(r"\.\.\. \[\d+ (?:lines|characters) truncated\] \.\.\.", r"\.\.\.\n</persisted-output>"),
)
