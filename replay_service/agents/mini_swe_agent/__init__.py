"""mini-swe-agent."""

import re

from replay_service.agents.mini_swe_agent import log, tools
from replay_service.agents.profile import EXIT_CODE, Profile, ToolStatus
from replay_service.trajectory import Message, Text, ToolCall, Turn

_LEADING_CODE = re.compile(
    rf'\s*(?:\{{\s*"returncode":\s*|(?:<exception>[\s\S]{{0,2000}}?</exception>\s*)?<returncode>){EXIT_CODE}'
)


def _status(result: Message, tool: str) -> ToolStatus | None:
    return ToolStatus.of_exit(found[1]) if (found := _LEADING_CODE.match(result.text)) else None


def _submit(last: Turn) -> Turn:
    """In the form of its recorded commands: a tool call, or a fenced block."""
    command = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    if last.calls:
        return Turn((ToolCall("call_submit", "bash", f'{{"command": "{command}"}}'),), "tool_calls")
    fence = re.search(r"```(\w*bash\w*)", last.text)
    return Turn((Text(f"```{fence[1] if fence else 'bash'}\n{command}\n```"),))


PROFILE = Profile(
    name=log.READER.name,
    readers=(log.READER,),
    injected_tags=("system_information",),
    volatile_text=(r"<important>\s*You are on MacOS[^<]{0,400}</important>",),
    task_templates=(
        r"Please solve this issue: (.*)\n\nYou can execute bash commands and edit files",
        r"<pr_description>\nConsider the following PR description:\n(.*)\n</pr_description>",  # for SWE-bench
    ),
    opening_marks=(r"Please solve this issue: [\s\S]*\n\nYou can execute bash commands and edit files",),
    output_starts=(r"\s*<(?:returncode|exception)>", r'\s*\{\s*"returncode":', r"The last command <command>"),
    closing_turn=_submit,
    status_readers=(_status,),
    playing=tools.PLAYING,
)
