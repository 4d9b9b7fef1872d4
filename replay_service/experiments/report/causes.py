"""Whether a trial's verdict is the recorded one, and why not: the first step that newly went wrong, or the phase."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from replay_service.experiments.calls import Trace, TrialIncident, changes_in, is_main, is_miss
from replay_service.experiments.sweep_folder import Planned, Trial
from replay_service.files.journal import JournalCall

Cause = Literal[
    "sandbox_start",
    "timeout",
    "slow",
    "killed",
    "limit",
    "network",
    "disk",
    "permission",
    "missing_file",
    "missing_command",
    "command_failed",
    "changed_output",
    "miss",
    "live_model",
    "verifier",
    "unknown",
]
IN_WORDS: dict[Cause, str] = {
    "sandbox_start": "a failed start",
    "timeout": "a timeout",
    "slow": "a command that had not finished",
    "killed": "a kill or no memory",
    "limit": "a limit on files or processes",
    "network": "the network",
    "disk": "the disk",
    "permission": "a permission",
    "missing_file": "a missing file",
    "missing_command": "a missing command",
    "command_failed": "a command that failed",
    "changed_output": "a changed output",
    "miss": "a miss of the replay",
    "live_model": "turns from the live model",
    "verifier": "a failure of the verifier itself",
    "unknown": "unknown",
}
REWARD_TOLERANCE = 1e-6

# The first that fits wins: a connection that timed out is the network, and a full disk leaves files missing.
_SIGNS: dict[Cause, str] = {
    "disk": r"no space left|disk quota|read-only file system|input/output error|\benospc\b",
    "limit": (
        r"too many open files|\be[mn]file\b|fork: (?:retry|resource temporarily)|can(?:not|'t) fork|file too large"
        r"|can't start new thread|(?:time|size) limit exceeded|argument list too long|exit 15[23]\b"
    ),
    "killed": r"\bkilled\b|out of memory|memoryerror|cannot allocate|\boom|sigkill|exit(?: code)? (?:137|-9)\b",
    "network": (
        r"could not resolve host|name resolution|name or service not known|network is unreachable|no route to host"
        r"|connection (?:refused|reset|timed out|aborted)|connect(?:ion)?(?:error|timeout)|(?:failed|unable) to connect"
        r"|couldn't connect|\be(?:connrefused|connreset|notfound|ai_again)\b|failed to fetch|max retries exceeded"
        r"|sslerror|certificate verify failed|bad gateway|service unavailable|too many requests"
    ),
    "timeout": r"timed out|timeout(?:error|expired)|deadline exceeded|exit(?: code)? 124\b",
    "permission": r"permission denied|operation not permitted|permissionerror|\be(?:acces|perm)\b",
    "missing_command": r"command not found|: \d+: \S+: not found|executable file not found|exit(?: code)? 127\b",
    "missing_file": (
        r"no such file|\bfilenotfounderror|\benoent\b|modulenotfounderror|no module named|cannot find module"
        r"|(?:file|path|directory) (?:\S+ )?(?:does not exist|not found)"
    ),
    "command_failed": (
        r"(?:error|exception|fatal|panic)(?:\[\w+\])?:|(?<!\b0 )\bfailed\b(?!: 0)|^E: |\berr!|\*\*\*.*error|^usage:"
        r"|: (?:cannot|can't|could not|unable to|invalid|unrecogni[sz]ed|unknown|unsupported|illegal)\b"
        r"|segmentation fault|illegal instruction|bus error|core dumped|^aborted|^terminated"
    ),
}
_PATTERNS = {cause: re.compile(signs, re.IGNORECASE) for cause, signs in _SIGNS.items()}
_HARMLESS = re.compile(r"warn(?:ing)?\b|deprecat|\bnotice\b|\bignor(?:ed|ing)\b|retrying|falling back|^hint:", re.I)
# What a verifier says of its own trouble. Any other complaint may be about the agent's work.
_VERIFIERS_OWN = re.compile(r"could not resolve host|name resolution|network is unreachable|no space left", re.I)
_VARYING = re.compile(r"\d+(?:[-:/]\d+)+(?:\.\d+)?|[\d.]+ ?[mµn]?s(?:ec\w*)?\b|\b(?:0x)?[0-9a-f]{7,}\b|^\[\d+\] \d+")
_PROMPT = re.compile(r"\S*[@:-]\S*[#$](?: |$)")  # a shell's, on a terminal's screen
_BREAK = re.compile(r"[\n\r…]|\\n")  # some agents send the output as JSON
_LONGEST_QUOTE = 300


class Explanation(NamedTuple):
    cause: Cause
    evidence: str | None = None  # the line that shows it
    incident: TrialIncident | None = None  # the command whose result holds that line


class Step(NamedTuple):
    cause: Cause
    change: TrialIncident
    has_failed: bool  # False: it only printed something else, or it finished late


def changed_rewards(then: Mapping[str, float], now: Mapping[str, float]) -> list[str]:
    """Their names. One that only one side has is changed, unless that side names none."""
    names = [*then, *(name for name in now if name not in then)] if then and now else []
    return [name for name in names if not is_same_reward(then.get(name, math.nan), now.get(name, math.nan))]


def is_same_reward(then: float, now: float) -> bool:
    return math.isclose(then, now, rel_tol=REWARD_TOLERANCE, abs_tol=REWARD_TOLERANCE)


def explain(trial: Trial, planned: Planned) -> Explanation:
    """The earliest failure wins, since what follows a fault is mostly its consequence."""
    trace = Trace([] if trial.calls_shared else trial.calls)
    stopped_short = not trial.calls_shared and trace.turns_served() < (planned.recorded_turns or 0)
    fault, steps = trial.exception or trial.error, list(steps_in(trace.calls))
    if trial.failed_phase == "start":
        return Explanation("sandbox_start", ": ".join(filter(None, [fault, error_line(trial.agent_output)])))
    failed = next((step for step in steps if step.has_failed), None)
    for call in trace.calls:
        if failed and is_main(call) and call.turn >= failed.change.turn:
            break
        if is_miss(call) and (is_main(call) or stopped_short):
            return Explanation("miss", call.cause)
        if call.reason == "stale":  # the reply that we served may be what made the next step fail
            return Explanation("unknown", call.cause)
    if failed:
        return Explanation(failed.cause, failed.change.error_line, failed.change)
    if found := _failure_of_agent(trial, planned, stopped_short):
        return found
    if trial.failed_phase == "verify":
        return Explanation("verifier", fault or f"exit {trial.verify_exit_code}")
    if any(call.action == "forward" for call in trace.calls):
        return Explanation("live_model")
    if trial.status == "errored" or stopped_short or is_edited(trial, planned):
        return Explanation("unknown", fault or ("the task was edited" if is_edited(trial, planned) else None))
    if step := next((step for step in steps if step.cause != "changed_output"), None):
        return Explanation(step.cause, step.change.error_line, step.change)
    complaints = _new_errors(_lines(trial.recorded_verifier_output), _lines(trial.verifier_output))
    if own := next(filter(_VERIFIERS_OWN.search, complaints), None):
        return Explanation("verifier", own[:_LONGEST_QUOTE])
    return Explanation("changed_output", None, steps[0].change) if steps else Explanation("unknown", fault)


def is_edited(trial: Trial, planned: Planned) -> bool:
    return bool(trial.task_checksum and planned.task_checksum and trial.task_checksum != planned.task_checksum)


def _failure_of_agent(trial: Trial, planned: Planned, stopped_short: bool) -> Explanation | None:
    fault = trial.exception or trial.error
    if trial.timed_out:
        return Explanation("timeout", fault) if stopped_short or not planned.recorded_timeout else None
    if trial.failed_phase == "verify" or not (fault or (trial.exit_code and stopped_short)):
        return None
    last_words = [fault, trial.exit_code and f"exit {trial.exit_code}", error_line(trial.agent_output)]
    cause, line = _sign_in([words for words in last_words if words])
    if not cause or cause == "command_failed":
        return Explanation("unknown", fault or error_line(trial.agent_output))
    return Explanation(cause, line)


def steps_in(calls: Sequence[JournalCall]) -> Iterator[Step]:
    """Each command whose result changed by more than warnings, times and errors that the recording has too."""
    changes, seen = list(changes_in(calls)), list[str]()  # a screen may show an earlier step's lines again
    for change in changes:
        then, now = _lines(change.recorded), _lines(change.observed)
        errors = _new_errors(then, now, seen)
        seen += [*then, *now] if change.tool is None else []
        status = change.observed_status
        newly_failed = _is_failure(status) and not _is_failure(change.recorded_status) and bool(change.recorded_status)
        cause, change.error_line = _sign_in([*errors, status or ""] if newly_failed else errors)
        if newly_failed:
            change.error_line = change.error_line or error_line(change.observed) or status
            yield Step(cause or "command_failed", change, True)
        elif cause:
            yield Step(cause, change, status is None)
        elif _is_unfinished(change):
            change.error_line = "the prompt had not come back"
            yield Step("slow", change, not _caught_up(calls, change))
        elif change.reason == "tool_status" or _gist(then) != _gist(now):
            yield Step("changed_output", change, False)


def error_line(output: str | None) -> str | None:
    """The last line that looks like an error, or else the last line."""
    lines = [line for line in _lines(output) if re.search(r"\w", line)]
    return next((line[:_LONGEST_QUOTE] for line in [*reversed(_new_errors([], lines)), *lines[-1:]]), None)


def _lines(text: str | None) -> list[str]:
    return [line for piece in _BREAK.split(text or "") if (line := piece.strip())]


def _new_errors(then: Sequence[str], now: Sequence[str], seen: Sequence[str] = ()) -> list[str]:
    """Lines of a kind of error that `now` has more of. Numbers, such as a process's, make no line new."""
    known = re.sub(r"\d+", "0", "\n".join([*then, *seen]))
    then, now = ([line for line in lines if not _HARMLESS.search(line)] for lines in (then, now))
    grown = [p for p in _PATTERNS.values() if len(list(filter(p.search, now))) > len(list(filter(p.search, then)))]
    return [line for line in now if any(p.search(line) for p in grown) and re.sub(r"\d+", "0", line) not in known]


def _sign_in(lines: Sequence[str]) -> tuple[Cause | None, str | None]:
    for cause, pattern in _PATTERNS.items():
        for line in lines:
            if sign := pattern.search(line):
                start = max(0, sign.end() - _LONGEST_QUOTE * 2 // 3)
                return cause, line[start : start + _LONGEST_QUOTE]
    return None, None


def _is_failure(status: str | None) -> bool:
    return status not in (None, "ok", "exit 0")


def _at_prompt(screen: str | None) -> bool:
    return any(map(_PROMPT.fullmatch, _lines(screen)))


def _is_unfinished(change: TrialIncident) -> bool:
    """An agent that reads a screen goes on after a set time, whether or not the command has ended."""
    ends_alike = _lines(change.recorded)[-1:] == _lines(change.observed)[-1:]
    is_hidden = ends_alike and "…" in (change.observed or "")[1:]  # the journal may have cut the prompt out
    return _at_prompt(change.recorded) and not _at_prompt(change.observed) and not is_hidden


def _caught_up(calls: Sequence[JournalCall], change: TrialIncident) -> bool:
    """Whether a later screen is back at the prompt. The shell has then run what was typed meanwhile."""
    return any(_at_prompt(r.observed) for call in calls if call.turn > change.turn for r in call.results)


def _gist(lines: Sequence[str]) -> set[str]:
    return {_VARYING.sub("", line) for line in lines if not (_HARMLESS.search(line) or _PROMPT.match(line))}
