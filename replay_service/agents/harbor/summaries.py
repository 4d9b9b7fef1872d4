"""terminus-2's summaries. Each is three calls, in files beside the run's: a summary, questions on it, and answers."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from replay_service.agents import terminus
from replay_service.agents.common.chatlog import ChatLog
from replay_service.agents.common.values import moment_of
from replay_service.agents.harbor.replies import reply_of
from replay_service.agents.profile import Neighbours
from replay_service.dialects.base import objects, text_of
from replay_service.files.records import LogFile, quietly
from replay_service.trajectory import Message, Turn

_FILE_NAME = re.compile(r"trajectory\.summarization-\d+-(summary|questions|answers)\.json")


class _SummaryCall(NamedTuple):
    prompt: Message
    reply: Turn
    copied_steps: int
    ended: float | None

    @property
    def exchange(self) -> list[Message]:
        return [self.prompt, self.reply.as_message()]


def add_summary(log: ChatLog, references: Sequence[dict[str, Any]], file: LogFile) -> float | None:
    """Add the three calls as side calls, and leave the history as the agent did. Gives the time when they ended."""
    paths = [file.path.with_name(Path(reference.get("trajectory_path") or "none").name) for reference in references]
    calls = {kind[1]: _call_in(path) for path in paths if (kind := _FILE_NAME.fullmatch(path.name))}
    summary, questions, answers = map(calls.get, ("summary", "questions", "answers"))
    # The file copies a step for every two messages that were sent, but not always the right steps.
    history = log.messages[: 2 * summary.copied_steps] if summary else []
    while history and history[-1].role != "assistant":
        history.pop()
    if summary:
        log.side_call(summary.reply, [*history, summary.prompt])
    if questions:
        log.side_call(questions.reply, [questions.prompt])
    if summary and answers:
        log.side_call(answers.reply, [*history, *summary.exchange, answers.prompt])
    if not (summary and questions and answers):
        file.warn("the files of a summarisation are missing, so a replay cannot get past it")
    log.messages = log.messages[:1] + (questions.exchange if questions else [])
    return answers.ended if answers else None


def _call_in(path: Path) -> _SummaryCall | None:
    steps = objects(next(quietly(path).records(), {}), "steps") if path.is_file() else []
    if [step.get("source") for step in steps[-2:]] != ["user", "agent"]:
        return None
    return _SummaryCall(
        prompt=Message("user", text_of(steps[-2].get("message"))),
        reply=reply_of(steps[-1:], terminus.NAME),
        copied_steps=len(steps) - 2,
        ended=moment_of(steps[-1].get("timestamp")),
    )


def log_that_holds(path: Path, neighbours: Neighbours) -> Path | None:
    """If `path` is one of a summary's files, the run's log that has its call as a side call."""
    if not _FILE_NAME.fullmatch(path.name):
        return None
    logs = [log for log in sorted(path.parent.glob("trajectory*.json")) if not _FILE_NAME.fullmatch(log.name)]
    replies = {run.turns[-1].text for run in neighbours.runs_in(path)}
    for log in filter(neighbours.__contains__, logs):
        if any(turn.side and turn.text in replies for run in neighbours.runs_in(log) for turn in run.turns):
            return log
    return None
