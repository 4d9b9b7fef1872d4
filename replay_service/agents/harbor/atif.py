"""Harbor's Agent Trajectory Interchange Format."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replay_service.agents import claude_code, codex, terminus
from replay_service.agents.common.chatlog import ChatLog
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig, id_of, moment_of, timing_of, tools_of
from replay_service.agents.harbor import episodes, summaries
from replay_service.agents.harbor.replies import reply_of, results_after, warn_of_unread
from replay_service.agents.harbor.steps import (
    Step,
    chains_of,
    grouped_by_call,
    is_codex_summary,
    is_split_by_block,
    results_of,
)
from replay_service.dialects.base import objects, text_of
from replay_service.files.records import LogError, LogFile, quietly
from replay_service.trajectory import Message, Reasoning, Text, Trajectory, Turn

_SCHEMA = "ATIF-v"
_MAIN_FILE = re.compile(r"trajectory(?:\.cont-(\d+))?\.json")
_NO_MODEL = "<synthetic>"  # the model of a message that Claude Code wrote itself


class _StepHistory:
    def __init__(self, document: dict[str, Any], file: LogFile, is_main: bool) -> None:
        self._file = file
        self._settings = dig(document, "agent", "extra") or {}
        self._agent = _agent_of(document)
        self._is_summariser = str(dig(document, "agent", "name")).startswith(terminus.SUMMARISER)
        self._is_terminus = self._agent == terminus.NAME
        self._replies = 0
        self._last_moment: float | None = None
        self.log = ChatLog(() if self._is_terminus else tools_of(dig(document, "agent", "tool_definitions")))
        name = _MAIN_FILE.fullmatch(str(file.plain_name)) if is_main and self._is_terminus else None
        self._episodes = episodes.Episodes(file.path.parent, file) if name else None
        self._part = int(name[1] or 0) if name else 0  # a summary may start a new file
        self._next_episode = self._first_episode(objects(document, "steps"))

    def _first_episode(self, steps: list[Step]) -> int | None:
        if not (self._episodes and self._part):
            return 0
        replies = [step for step in steps if step["source"] == "agent" and not step.get("is_copied_context")]
        for position, step in enumerate(replies):
            if (number := episodes.number_in(objects(step, "tool_calls"))) is not None:
                return number - position
        return self._episodes.number_of(text_of(replies[0].get("message"))) if replies else None

    def add_unlisted_episodes(self) -> None:
        goes_on = any(self._file.path.parent.glob(f"trajectory.cont-{self._part + 1}.json*"))
        if self._episodes and self._next_episode is not None and not goes_on:
            self._episodes.add_from(self._next_episode, self.log)

    def take(self, steps: list[Step]) -> None:
        """One step, or the steps of one model call."""
        step = steps[0]
        match step["source"]:
            case "user":
                self._take_prompt(text_of(step.get("message")))
            case "system":
                self._take_system(step)
            case "agent" if step.get("llm_call_count") == 0 or step.get("model_name") == _NO_MODEL:
                pass  # the agent acted without the model
            case "agent":
                self._take_reply(steps)
            case source:
                raise ValueError(f"step {step.get('step_id')} has the unknown source {source!r:.40}")
        if step["source"] == "agent" or not self._replies:  # a summary's steps are written afterwards
            self._last_moment = moment_of(step.get("timestamp"))

    def take_codex_summary(self, steps: list[Step]) -> None:
        """Codex goes on with the user's messages and the summary. The words that it puts before that are lost."""
        turn = reply_of(steps, self._agent)
        self.log.side_call(turn, self.log.messages)
        kept = [message for message in self.log.messages if message.role in ("system", "user")]
        self.log.messages = [*kept, Message("user", f"{codex.PROFILE.compaction_marks[0]}\n{turn.text}")]

    def _take_prompt(self, text: str) -> None:
        if self._agent == claude_code.PROFILE.name and text.startswith(claude_code.PROFILE.compaction_marks):
            self.log.messages = []
        self.log.add(Message("user", text))

    def _take_system(self, step: Step) -> None:
        """Once the run is under way, a system step is the harness's note to the reader."""
        results = results_of(step)
        references = [reference for result in results for reference in objects(result, "subagent_trajectory_ref")]
        if self._is_terminus and references:
            self._last_moment = summaries.add_summary(self.log, references, self._file)
        elif dig(step, "extra", "context_management", "boundary") == "replace":
            system = [message for message in self.log.messages if message.role == "system"]
            summary = [Message("user", text_of(result["content"])) for result in results if result.get("content")]
            self.log.messages = system + summary
        elif all(message.role == "system" for message in self.log.messages):
            # terminus-2 has no system prompt, whatever its older logs call the first message.
            self.log.add(Message("user" if self._is_terminus else "system", text_of(step.get("message"))))

    def _take_reply(self, steps: list[Step]) -> None:
        turn = reply_of(steps, self._agent)
        if self._is_terminus:
            # It writes a step once the commands have run, and then makes the next call.
            turn = replace(self._as_terminus_wrote(turn, steps[0]), timing=timing_of(self._last_moment))
        if steps[0].get("is_copied_context"):
            self.log.add(turn.as_message())
        else:
            for step in steps:
                warn_of_unread(step, self._file)
                if (step.get("llm_call_count") or 1) > 1:
                    self._file.warn(f"step {step.get('step_id')} merges several model calls, and is served as one")
                    turn = replace(turn, rebuilt=True)
            self.log.reply(turn)
            self._replies += 1
        self.log.add(*results_after(turn, steps))

    def _as_terminus_wrote(self, turn: Turn, step: Step) -> Turn:
        calls = objects(step, "tool_calls")
        number, is_copy = episodes.number_in(calls), step.get("is_copied_context")
        if not is_copy:
            number = self._next_episode if number is None else number
            self._next_episode = None if number is None else number + 1
        if (self._is_summariser and not calls and not is_copy) or not terminus.has_only_its_calls(calls):
            return turn
        saved = self._episodes.response(number) if self._episodes and number is not None else None
        is_digest = not saved and terminus.is_digest(turn.text, calls, results_of(step))
        rebuilt = terminus.rebuilt_reply(turn.text, calls, self._settings.get("parser")) if is_digest else None
        if not (saved or is_digest):
            return turn
        reasoning = [part for part in turn.parts if isinstance(part, Reasoning)]
        return replace(turn, parts=(*reasoning, Text(saved or rebuilt or turn.text)), rebuilt=rebuilt is not None)


def _agent_of(document: dict[str, Any]) -> str:
    name: str = dig(document, "agent", "name") or ""
    return terminus.NAME if name.startswith(terminus.NAME) else name


def _trajectories(
    document: dict[str, Any], file: LogFile, parent: str | None, is_embedded: bool = False
) -> Iterator[Trajectory]:
    agent, steps = _agent_of(document), objects(document, "steps")
    session, parent = _sessions(document, file, parent)
    split_by_block = is_split_by_block(agent, steps)
    for number, chain in enumerate(chains_of(steps, file)):
        run = _StepHistory(document, file, is_main=not (number or is_embedded))
        groups = grouped_by_call(chain, split_by_block)
        for group, following in zip_longest(groups, groups[1:]):
            if agent == codex.PROFILE.name and following and is_codex_summary(group[-1], following[0]):
                run.take_codex_summary(group)
            else:
                run.take(group)
        run.add_unlisted_episodes()
        models = [dig(document, "agent", "model_name"), *(step.get("model_name") for step in chain)]
        yield Trajectory(
            turns=run.log.turns,
            model=next(filter(None, models[::-1] if number else models), None),
            agent=agent or None,
            session=f"{session}/{number}" if number else session,
            parent_session=session if number else parent,
            trailing=run.log.trailing,
            lacks=() if agent == terminus.NAME else ("system", "output"),  # converters rewrite them
        )
    for embedded in objects(document, "subagent_trajectories"):
        yield from _trajectories(embedded, file, session, is_embedded=True)


def _sessions(document: dict[str, Any], file: LogFile, parent: str | None) -> tuple[str, str | None]:
    """The document's own session, and its parent's."""
    session = id_of(document.get("session_id")) or str(file.path)
    parent = parent or dig(document, "agent", "extra", "parent_session_id")
    if continuation := dig(document, "agent", "extra", "continuation_index"):
        parent = session.partition("-cont-")[0]
        session = f"{parent}-cont-{continuation}"
    elif parent == session or (parent and not document.get("session_id")):  # a run's agents may share one id
        session = f"{parent}/{document.get('trajectory_id') or file.path.stem}"
    return session, parent


def _read(file: LogFile) -> Iterator[Trajectory]:
    for document in file.records():
        if document["schema_version"].removeprefix(_SCHEMA).partition(".")[0] != "1":
            raise file.error(f"{document['schema_version']} is newer than this release reads")
        yield from _trajectories(document, file, _referring_session(file))


def _referring_session(file: LogFile) -> str | None:
    """A sub-agent's file need not name its parent, but the `trajectory.json` beside it names the file."""
    main = quietly(file.path.with_name("trajectory.json"))
    if main.path == file.path or not file.path.name.startswith("trajectory.") or not main.path.is_file():
        return None
    try:
        document = next(main.records(), None)
    except LogError:
        return None  # it reports itself when it is loaded
    for step in dig(document, "steps") or ():
        for result in results_of(step):
            for reference in objects(result, "subagent_trajectory_ref"):
                if Path(reference.get("trajectory_path") or "").name == file.path.name:
                    return id_of(dig(document, "session_id")) or str(main.path)
    return None


READER = Reader(
    name="atif",
    recognises=lambda record: str(record.get("schema_version")).startswith(_SCHEMA),
    read=_read,
    marks=rb'"schema_version"\s*:\s*"ATIF|"source"\s*:\s*"(system|user|agent)"',
    opening=rb'\{\s*"schema_version":\s*"ATIF-v',
    converted=True,
)
