"""pi's tools, as actions. They have the usual names."""

from replay_service.actions import Edit
from replay_service.agents.common.playing import Playing, changes_in

PLAYING = Playing(
    tools={"edit": lambda use: [Edit(use.path, changes_in(use), "typography", is_in_turn=False)]},
    own_files=(r"/pi-bash-\w+\.log\Z",),
    refusals=(
        r"Validation failed for tool|Tool \S+ not found|Skipped due to queued|No changes made to |Offset \d+ is beyond",
    ),
    wrapping=(
        r"\s*Command (?:exited with code -?\d+|timed out after [\d.]+ seconds)\Z",
        r"\A\(no output\)\s*\Z",
        r"\n\n\[\d+ more lines in file\. .*\]\Z",
        r"\ARead image file .*",
    ),
    cuts=(r"\n\n\[Showing (?:lines|last) .*\]\Z", r"\A(?=[\s\S]*\[Showing .*Full output: .*\]\Z)"),
)
