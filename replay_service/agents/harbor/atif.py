"""Harbor's Agent Trajectory Interchange Format."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.agents import terminus
from replay_service.agents.common.chatlog import ChatLog
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig, id_of, tools_of
from replay_service.dialects.base import count_in, objects, text_of
from replay_service.files.records import LogError, LogFile
from replay_service.trajectory import Message, Part, Reasoning, Text, ToolCall, Trajectory, Turn, Usage

_SCHEMA = "ATIF-v"
_PLACEHOLDERS = ("(no assistant text)", "(tool use)")


class _StepHistory:
    def __init__(self, document: dict[str, Any], file: LogFile) -> None:
        self._file = file
        self._settings = dig(document, "agent", "extra") or {}
        self.agent: str = dig(document, "agent", "name") or ""
        self._is_summariser = self.agent.startswith(terminus.SUMMARISER)
        self._is_terminus = self.agent.startswith(terminus.NAME)
        if self._is_terminus:
            self.agent = terminus.NAME
        self.log = ChatLog(() if self._is_terminus else tools_of(dig(document, "agent", "tool_definitions")))

    def take(self, step: dict[str, Any]) -> None:
        match step["source"]:
            case "user":
                self.log.add(Message("user", text_of(step.get("message"))))
            case "system":
                self._take_system(step)
            case "agent" if step.get("llm_call_count") != 0:  # 0: the harness acted without the model
                self._take_reply(step)
            case "agent":
                pass
            case source:
                raise ValueError(f"step {step.get('step_id')} has the unknown source {source!r:.40}")

    def _take_system(self, step: dict[str, Any]) -> None:
        """Once the run is under way, a system step is the harness's note to the reader."""
        results = _results(step)
        references = [reference for result in results for reference in objects(result, "subagent_trajectory_ref")]
        if self._is_terminus and references:
            self.log.messages = self.log.messages[:1] + terminus.questions(references, self._file)
        elif dig(step, "extra", "context_management", "boundary") == "replace":
            system = [message for message in self.log.messages if message.role == "system"]
            summary = [Message("user", text_of(result["content"])) for result in results if result.get("content")]
            self.log.messages = system + summary
        elif all(message.role == "system" for message in self.log.messages):
            self.log.add(Message("system", text_of(step.get("message"))))

    def _take_reply(self, step: dict[str, Any]) -> None:
        turn = self._turn(step)
        if step.get("is_copied_context"):
            self.log.add(turn.as_message())
        else:
            if (step.get("llm_call_count") or 1) > 1:
                self._file.warn(f"step {step.get('step_id')} merges several model calls, and is served as one")
                turn = replace(turn, rebuilt=True)
            self.log.reply(turn)
        results = [result for result in _results(step) if result.get("content") is not None]
        if turn.calls:
            self.log.add(*(Message("tool", text_of(r["content"]), call_id=r.get("source_call_id")) for r in results))
        elif results:
            self.log.add(Message("user", "\n".join(text_of(result["content"]) for result in results)))

    def _turn(self, step: dict[str, Any]) -> Turn:
        text, logged = text_of(step.get("message")), objects(step, "tool_calls")
        calls = [
            ToolCall(
                call.get("tool_call_id") or "", call["function_name"], jsontext.arguments_text(call.get("arguments"))
            )
            for call in logged
        ]
        rebuilt = not all(isinstance(call.get("arguments"), str) for call in logged)
        is_summary = self._is_summariser and not logged and not step.get("is_copied_context")
        if self._is_terminus and not is_summary and terminus.is_digest(text, logged, _results(step)):
            folder, parser = self._file.path.parent, self._settings.get("parser")
            text, rebuilt = terminus.reply_text(text, logged, parser, folder, len(self.log.turns))
            calls = []
        elif self._is_caption(text, calls):
            text, rebuilt = "", True
        parts: list[Part] = [Reasoning(step["reasoning_content"])] if step.get("reasoning_content") else []
        if text:
            parts.append(Text(text))
        return Turn((*parts, *calls), usage=_usage(step.get("metrics")), rebuilt=rebuilt)

    def _is_caption(self, text: str, calls: list[ToolCall]) -> bool:
        """Text that a converter made up."""
        if text in _PLACEHOLDERS or any(text == f"Executed {call.name} {call.id}" for call in calls):
            return True
        return self.agent == "openhands" and bool(calls)


def _results(step: dict[str, Any]) -> list[dict[str, Any]]:
    return objects(step.get("observation") or {}, "results")


def _usage(metrics: Any) -> Usage | None:
    prompt, completion = count_in(metrics, "prompt_tokens"), count_in(metrics, "completion_tokens")
    if not prompt and not completion:
        return None
    written = count_in(metrics, "extra", "cache_creation_input_tokens")
    reasoning = count_in(metrics, "extra", "reasoning_tokens") or count_in(metrics, "extra", "reasoning_output_tokens")
    return Usage(prompt, completion, count_in(metrics, "cached_tokens"), written, reasoning)


def _trajectories(document: dict[str, Any], file: LogFile, parent: str | None) -> Iterator[Trajectory]:
    run, steps = _StepHistory(document, file), objects(document, "steps")
    for step in steps:
        run.take(step)
    session = id_of(document.get("session_id")) or str(file.path)
    parent = parent or dig(document, "agent", "extra", "parent_session_id")
    if continuation := dig(document, "agent", "extra", "continuation_index"):
        parent = session.partition("-cont-")[0]
        session = f"{parent}-cont-{continuation}"
    elif parent == session or (parent and not document.get("session_id")):  # a run's agents may share one id
        session = f"{parent}/{document.get('trajectory_id') or file.path.stem}"
    model = dig(document, "agent", "model_name") or next(filter(None, (step.get("model_name") for step in steps)), None)
    log = run.log
    yield Trajectory(log.turns, None, None, model, run.agent or None, None, session, parent, log.trailing)
    for embedded in objects(document, "subagent_trajectories"):
        yield from _trajectories(embedded, file, session)


def _read(file: LogFile) -> Iterator[Trajectory]:
    for document in file.records():
        if document["schema_version"].removeprefix(_SCHEMA).partition(".")[0] != "1":
            raise file.error(f"{document['schema_version']} is newer than this release reads")
        yield from _trajectories(document, file, _referring_session(file))


def _referring_session(file: LogFile) -> str | None:
    """A sub-agent's file need not name its parent, but the `trajectory.json` beside it names the file."""
    main = LogFile(file.path.with_name("trajectory.json"), lambda warning: None)
    if main.path == file.path or not file.path.name.startswith("trajectory.") or not main.path.is_file():
        return None
    try:
        document = next(main.records(), None)
    except LogError:
        return None  # it reports itself when it is loaded
    for step in dig(document, "steps") or ():
        for result in _results(step):
            for reference in objects(result, "subagent_trajectory_ref"):
                if Path(reference.get("trajectory_path") or "").name == file.path.name:
                    return id_of(dig(document, "session_id")) or str(main.path)
    return None


READER = Reader(
    name="atif",
    recognises=lambda record: str(record.get("schema_version")).startswith(_SCHEMA),
    read=_read,
    marks=rb'"schema_version"\s*:\s*"ATIF|"source"\s*:\s*"(system|user|agent)"',
    converted=True,
)
