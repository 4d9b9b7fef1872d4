"""Whether a trial's verdict is the recorded one, and why not: the first step that newly went wrong, or the phase."""

import math
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Literal, NamedTuple

from replay_service.experiments.calls import TrialIncident, changes_in, is_main, is_miss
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
Symptom = tuple[str | None, Cause]  # a command, and what went wrong with it

# The first that fits wins: a connection that timed out is the network, and a full disk leaves files missing.
_SIGNS: dict[Cause, str] = {
    "disk": r"no space left|disk quota|read-only file system|input/output error|\benospc\b",
    "limit": (
        r"too many open files|\be[mn]file\b|fork: (?:retry|resource temporarily)|can(?:not|'t) fork|file too large"
        r"|can't start new thread|(?:time|size) limit exceeded|argument list too long|exit 15[23]\b"
    ),
    "killed": r"\bkilled\b|out of memory|memoryerror|cannot allocate|\boom|sigkill|(?:exit|code)[ =](?:137|-9)\b",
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
# What a line only mentions is no sign: a file called `killed.txt`, a test's name, the code that a traceback quotes.
_MENTIONED = re.compile(
    r"'\w+'|(?<![\w-])[\w-]*(?:[a-z]_(?!code)\w*|\.[a-z]{1,4}(?![\w.])|(?<![Ii]nput)/[\w./-]*)"
    r"|^(?:> +)?(?:except|with|raise|import|from|def|class|if|assert|return) .*"
)
_CONSEQUENCES: tuple[Cause, ...] = ("missing_file", "missing_command", "command_failed")  # often, of an earlier fault
# What a verifier says of its own trouble. Any other complaint may be about the agent's work.
_VERIFIERS_OWN = re.compile(r"could not resolve host|name resolution|network is unreachable|no space left", re.I)
_NUMBER = re.compile(r"\b(?:0x)?[0-9a-f]{7,}\b|\d+(?:\.\d+)*(?: ?[mµn]?s\b|[KMGT]i?B?\b)?")
_PROMPT = re.compile(r"\S*[@:-]\S*[#$](?: |$)")  # a shell's, on a terminal's screen
# Some agents send the output as JSON, of which the journal keeps only a part.
_BREAK = re.compile(r'[\n\r…]|\\[nr](?:",?$)?|^ *"\w+": "', re.MULTILINE)
_ESCAPE = re.compile(r'\\u00([2-7][0-9a-f])|\\(")')
_LONGEST_QUOTE = 300
_KILLED = (137, -9)  # exit codes


class Explanation(NamedTuple):
    cause: Cause
    evidence: str | None = None  # the line that shows it
    incident: TrialIncident | None = None  # the command whose result holds that line


class Step(NamedTuple):
    cause: Cause
    change: TrialIncident
    has_failed: bool  # False: it printed an error and went on, or it only printed something else, or it finished late

    @property
    def symptom(self) -> Symptom:
        return self.change.command, self.cause


def changed_rewards(then: Mapping[str, float], now: Mapping[str, float]) -> list[str]:
    """Their names. One that only one side has is changed, unless that side names none."""
    names = [*then, *(name for name in now if name not in then)] if then and now else []
    return [name for name in names if not is_same_reward(then.get(name, math.nan), now.get(name, math.nan))]


def is_same_reward(then: float, now: float) -> bool:
    return math.isclose(then, now, rel_tol=REWARD_TOLERANCE, abs_tol=REWARD_TOLERANCE)


def explain(trial: Trial, planned: Planned, harmless: Container[Symptom] = ()) -> Explanation:
    """The earliest failure wins, since what follows a fault is mostly its consequence."""
    trace = trial.trace
    stopped_short = not trial.calls_shared and trace.turns_served() < (planned.recorded_turns or 0)
    fault = trial.exception or trial.error
    if trial.failed_phase == "start":
        return Explanation("sandbox_start", ": ".join(filter(None, [fault, error_line(trial.agent_output)])))
    every_step = list(_steps_in(trace.calls))
    steps = [step for step in every_step if step.change.reason == "tool_status" or step.symptom not in harmless]
    failed = next((step for step in steps if step.has_failed), None)
    for call in trace.calls:
        if failed and is_main(call) and call.turn >= failed.change.turn:
            break
        if is_miss(call) and (is_main(call) or stopped_short):
            return Explanation("miss", call.cause)
        if call.reason == "stale":  # the reply that we served may be what made the next step fail
            return Explanation("unknown", call.cause)
    first = _first_with_error(every_step)
    if failed and first and first.cause != failed.cause and failed.cause in _CONSEQUENCES:
        return Explanation("unknown", first.change.error_line, first.change)  # either may be the cause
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
    if step := _first_with_error(steps):
        return Explanation(step.cause, step.change.error_line, step.change)
    complaints = _new_errors(_lines(trial.recorded_verifier_output), _lines(trial.verifier_output))
    if own := next(filter(_VERIFIERS_OWN.search, complaints), None):
        return Explanation("verifier", own[:_LONGEST_QUOTE])
    # After a late step, each screen holds other lines than it did.
    if steps and all(step.cause != "slow" for step in every_step):
        return Explanation("changed_output", None, steps[0].change)
    return Explanation("unknown", fault)


def symptoms_in(trials: Iterable[Trial]) -> set[Symptom]:
    return {step.symptom for trial in trials for step in _steps_in(trial.trace.calls)}


def _first_with_error(steps: Sequence[Step]) -> Step | None:
    return next((step for step in steps if step.has_failed or step.cause not in ("slow", "changed_output")), None)


def is_edited(trial: Trial, planned: Planned) -> bool:
    return bool(trial.task_checksum and planned.task_checksum and trial.task_checksum != planned.task_checksum)


def _failure_of_agent(trial: Trial, planned: Planned, stopped_short: bool) -> Explanation | None:
    fault = trial.exception or trial.error
    if trial.timed_out:
        return Explanation("timeout", fault) if stopped_short or not planned.recorded_timeout else None
    if trial.exit_code in _KILLED:
        return Explanation("killed", f"the agent exited with {trial.exit_code}")
    if trial.failed_phase == "verify" or not (fault or (trial.exit_code and stopped_short)):
        return None
    last_words = [fault, trial.exit_code and f"exit {trial.exit_code}", error_line(trial.agent_output)]
    cause, line = _sign_in([words for words in last_words if words])
    if not cause or cause == "command_failed":
        return Explanation("unknown", fault or error_line(trial.agent_output))
    return Explanation(cause, line)


def _steps_in(calls: Sequence[JournalCall]) -> Iterator[Step]:
    """Each command whose result changed by more than warnings, numbers and errors that the recording has too."""
    changes, seen = list(changes_in(calls)), list[str]()  # a screen may show an earlier step's lines again
    for change in changes:
        then, now = _lines(change.recorded), _lines(change.observed)
        errors = _new_errors(then, now, seen)
        seen += [*then, *now] if change.tool is None else []
        status = change.observed_status
        newly_failed = _is_failure(status) and not _is_failure(change.recorded_status) and bool(change.recorded_status)
        cause, change.error_line = _sign_in([*errors, status or ""] if newly_failed else errors)
        if newly_failed:
            added = "\n".join(line for line in now if line not in then)
            change.error_line = change.error_line or error_line(added) or status
            yield Step(cause or "command_failed", change, True)
        elif cause:
            yield Step(cause, change, status is None and not _went_on(then, now, errors[-1]))
        elif _is_unfinished(change):
            change.error_line = "the prompt had not come back"
            yield Step("slow", change, not _caught_up(calls, change))
        elif change.reason == "tool_status" or _gist(then) != _gist(now):
            yield Step("changed_output", change, False)


def failed_steps(trial: Trial) -> list[TrialIncident]:
    return [step.change for step in _steps_in(trial.trace.calls) if step.cause != "changed_output"]


def error_line(output: str | None) -> str | None:
    """The last line that looks like an error, or else the last line."""
    lines = [line for line in _lines(output) if re.search(r"\w", line)]
    return next((line[:_LONGEST_QUOTE] for line in [*reversed(_new_errors([], lines)), *lines[-1:]]), None)


def _lines(text: str | None) -> list[str]:
    lines = filter(None, map(str.strip, _BREAK.split(text or "")))
    return [_ESCAPE.sub(lambda escape: escape[2] or chr(int(escape[1], 16)), line) for line in lines]


def _new_errors(then: Sequence[str], now: Sequence[str], seen: Sequence[str] = ()) -> list[str]:
    """Lines of a kind of error that `now` has more of. Numbers, such as a process's, make no line new."""
    known = re.sub(r"\d+", "0", "\n".join([*then, *seen]))
    before, after = ([set() if _HARMLESS.search(line) else _signs(line) for line in lines] for lines in (then, now))
    grown = Counter(chain(*after)) - Counter(chain(*before))
    lines = (line for line, signs in zip(now, after, strict=True) if signs & grown.keys())
    return [line for line in lines if re.sub(r"\d+", "0", line) not in known]


def _signs(line: str) -> set[Cause]:
    said = _without_mentions(line)
    return {cause for cause, pattern in _PATTERNS.items() if pattern.search(said)}


def _without_mentions(line: str) -> str:
    return _MENTIONED.sub(lambda mention: "x" * len(mention[0]), line)


def _sign_in(lines: Sequence[str]) -> tuple[Cause | None, str | None]:
    for cause, pattern in _PATTERNS.items():
        for line in lines:
            if sign := pattern.search(_without_mentions(line)):
                start = max(0, sign.end() - _LONGEST_QUOTE * 2 // 3)
                return cause, line[start : start + _LONGEST_QUOTE]
    return None, None


def _went_on(then: Sequence[str], now: Sequence[str], error: str) -> bool:
    """Whether the command, after this line, printed what it did in the recording."""
    following = now[now.index(error) + 1 :][:1]
    return any(line in then and not _PROMPT.match(line) for line in following)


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
    """Whether a later screen is back at the prompt, with no Ctrl-C. The shell has then run what was typed meanwhile."""
    screens = (result.observed or "" for call in calls if call.turn > change.turn for result in call.results)
    return "^C" not in next((screen for screen in screens if _at_prompt(screen) or "^C" in screen), "^C")


def _gist(lines: Sequence[str]) -> set[str]:
    """Times, sizes, versions and ids differ between any two hosts."""
    return {
        " ".join(_NUMBER.sub("", line).split()) for line in lines if not (_HARMLESS.search(line) or _PROMPT.match(line))
    }
