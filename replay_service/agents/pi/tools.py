"""pi's tools have the usual names and meanings."""

from replay_service.agents.common.playing import Playing

PLAYING = Playing(
    refusals=(r"Validation failed for tool|Tool \S+ not found|Skipped due to queued|No changes made to ",),
    wrapping=(
        r"\s*Command (?:exited with code -?\d+|timed out after [\d.]+ seconds)\Z",
        r"\A\(no output\)\Z",
        r"\n\n\[\d+ more lines in file\. .*\]\Z",
        r"\ARead image file .*",
    ),
    cuts=(r"\n\n\[Showing (?:lines|last) .*\]\Z", r"\A(?=[\s\S]*\[Showing .*Full output: .*\]\Z)"),
)
