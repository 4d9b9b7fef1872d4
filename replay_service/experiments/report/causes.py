"""Why a trial's verdict is not the recorded one, as far as its evidence shows."""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from replay_service.experiments.calls import TrialIncident, changes_in, incident_of, is_divergence, is_main, is_miss
from replay_service.experiments.sweep_folder import Planned, Trial
from replay_service.files.journal import JournalCall

Cause = Literal[
    "timeout",
    "killed",
    "network",
    "disk",
    "missing_file",
    "missing_command",
    "miss",
    "live_model",
    "verifier",
    "unknown",
]
IN_WORDS: dict[Cause, str] = {
    "timeout": "a timeout",
    "killed": "a kill or no memory",
    "network": "the network",
    "disk": "the disk",
    "missing_file": "a missing file",
    "missing_command": "a missing command",
    "miss": "a miss of the replay",
    "live_model": "turns from the live model",
    "verifier": "the verifier, on an unchanged run",
    "unknown": "unknown",
}

# The first that fits wins: a connection that timed out is the network, and a full disk leaves files missing.
_SIGNS: dict[Cause, str] = {
    "disk": r"no space left|disk quota|read-only file system|input/output error|\benospc\b|file too large",
    "killed": r"\bkilled\b|out of memory|memoryerror|cannot allocate memory|\boom|sigkill|exit(?: code)? (?:137|-9)\b",
    "network": (
        r"could not resolve|name resolution|name or service not known|network is unreachable|no route to host"
        r"|connection (?:refused|reset|timed out|aborted)|connect(?:ion)?(?:error|timeout)|(?:failed|unable) to connect"
        r"|couldn't connect|\be(?:connrefused|connreset|notfound|ai_again)\b|failed to fetch|max retries exceeded"
        r"|sslerror|bad gateway|service unavailable|too many requests"
    ),
    "timeout": r"timed out|timeout(?:error|expired)|deadline exceeded|exit(?: code)? 124\b",
    "missing_command": r"command not found|: \d+: \S+: not found|executable file not found|exit(?: code)? 127\b",
    "missing_file": (
        r"no such file|\bfilenotfounderror|\benoent\b|modulenotfounderror|no module named|cannot find module"
        r"|(?:file|path|directory) (?:\S+ )?(?:does not exist|not found)"
    ),
}
_PATTERNS = {cause: re.compile(signs, re.IGNORECASE) for cause, signs in _SIGNS.items()}
_LONGEST_QUOTE = 300


class Explanation(Struct, kw_only=True):
    cause: Cause
    evidence: str | None = None  # the line that shows it
    incident: TrialIncident | None = None  # the command whose result holds that line


def explain(trial: Trial, planned: Planned, calls: Sequence[JournalCall], stopped_short: bool) -> Explanation:
    """The earliest evidence wins, since what follows a fault is mostly its consequence."""
    for call in calls:
        for change in changes_in([call]):
            then = f"{change.recorded or ''}\n{change.recorded_status or ''}"
            if found := _new_sign(then, f"{change.observed or ''}\n{change.observed_status or ''}"):
                found.incident = change
                return found
        if is_miss(call) and (is_main(call) or stopped_short):
            return Explanation(cause="miss", evidence=incident_of(call).cause)
    if trial.timed_out and not planned.recorded_timeout:
        return Explanation(cause="timeout", evidence=trial.exception)
    fault = None if trial.timed_out else trial.exception or trial.error
    endings = [f"exit {code}" for code in (trial.exit_code, trial.verify_exit_code) if code]
    if found := _new_sign("", "\n".join([fault or "", *endings])):
        return found
    if any(call.action == "forward" for call in calls):
        return Explanation(cause="live_model")
    if found := _new_sign(trial.recorded_verifier_output or "", trial.verifier_output or ""):
        return found
    is_unchanged = calls and not (stopped_short or any(map(is_divergence, calls)) or any(changes_in(calls)))
    was_compared = len(calls) == 1 or any(call.results for call in calls)
    if is_unchanged and was_compared and not fault:
        return Explanation(cause="verifier")
    return Explanation(cause="unknown", evidence=fault)


def _new_sign(recorded: str, observed: str) -> Explanation | None:
    """A sign in a line of `observed`, which `recorded` has less often."""
    known = set(map(str.strip, recorded.splitlines()))
    for cause, pattern in _PATTERNS.items():
        if len(pattern.findall(observed)) > len(pattern.findall(recorded)):
            for line in map(str.strip, observed.splitlines()):
                if line not in known and (sign := pattern.search(line)):
                    start = max(0, sign.end() - _LONGEST_QUOTE * 2 // 3)
                    return Explanation(cause=cause, evidence=line[start : start + _LONGEST_QUOTE])
    return None
