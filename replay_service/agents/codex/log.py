"""Codex's `rollout-*.jsonl`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from replay_service.agents.codex.lines import is_result, item_of, lines_that_count
from replay_service.agents.common.chatlog import once_each
from replay_service.agents.common.lost_lines import LogLine, lines_of
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig, moment_of, timing_of
from replay_service.dialects import responses
from replay_service.dialects.base import count_in, objects, tool_of, with_all_reasoning, without
from replay_service.files.history import Transcript
from replay_service.files.records import LogFile
from replay_service.trajectory import FinishReason, Message, Opaque, Part, Text, Tool, ToolCall, Trajectory, Turn, Usage

_SUMMARY_PREAMBLE = "Another language model started"  # one line, then the summary as the model wrote it
# The rollout has these parts of the instructions, but they are sent only where the plan tool is on.
_ABOUT_PLANS = re.compile(
    r"^## (?:Planning|Plan tool|Plan Mode vs update_plan tool|`update_plan`)\n.*?(?=^##? |\Z)"
    r"|^- (?:Use the plan tool|If you create a checklist)[^\n]*",
    re.MULTILINE | re.DOTALL,
)
CLIENT_FIELD = "internal_chat_message_metadata_passthrough"  # Codex adds it to items, with the time
_INPUT_KINDS = ("message", "agent_message", "additional_tools", "compaction_trigger")
_NEVER_SENT = ("ghost_snapshot", "other")
_COMPACTION_KINDS = ("compaction", "compaction_summary")


@dataclass
class _ItemRun:
    """A run of the model's items. The rollout has no other mark for one call."""

    started: float | None
    answers: int | None  # how much of the history its request held, where the rollout says
    ended: float | None = None
    items: list[dict[str, Any]] = field(default_factory=list)
    usage: Usage | None = None
    closed: bool = False
    broke_off: bool = False
    paused: bool = False
    is_summary: bool = False
    is_inherited: bool = False  # copied from the parent into a forked sub-agent's rollout

    def turn(self) -> Turn:
        parts = responses.read_parts(without(item, CLIENT_FIELD) for item in self.items)
        timing = timing_of(self.started, ended=self.ended)
        finish_reason: FinishReason = "pause" if self.paused and not _has_client_work(parts) else "stop"
        return Turn(parts, finish_reason, usage=self.usage, timing=timing)


def _has_client_work(parts: Sequence[Part]) -> bool:
    return any(isinstance(part, ToolCall) or (isinstance(part, Opaque) and not part.optional) for part in parts)


class _Rollout:
    def __init__(self, meta: dict[str, Any], file: LogFile) -> None:
        self.meta = meta
        self._model: str | None = None
        self._transcript = Transcript()
        instructions = _ABOUT_PLANS.split(dig(meta, "base_instructions", "text") or "")
        self._system = [Message("system", text) for text in instructions if text.strip()]
        self._transcript.add(*self._system)
        # The newest reply, and the inputs since: its usage can still come after them.
        self._reply: _ItemRun | None = None
        self._inputs: list[Message] = []
        self._ready_at: float | None = None
        self._early_usage: tuple[Usage, float | None] | None = None
        self._is_mid_task = False  # nothing has come since the newest reply that would make Codex ask again
        self._tools: tuple[Tool, ...] = ()  # only some models get them as items, which the rollout keeps
        self._stored_tools: tuple[Tool, ...] = ()
        self._warn = once_each(file)
        self._has_usage_records = False
        self._exit_codes: dict[str, int | None] = {}

    def take(self, line: dict[str, Any]) -> None:
        payload, time = line.get("payload") or {}, moment_of(line.get("timestamp"))
        match line.get("type"):
            case "response_item" if responses.is_model_item(payload):
                self._take_model_item(line, time)
            case "response_item" if payload.get("type") not in _NEVER_SENT:
                self._take_input(payload)
                self._ready_at = time
            case "token_usage_record":
                self._has_usage_records = True
                self._take_usage(payload.get("usage"), time)
            case "event_msg":
                self._take_event(payload, time)
            case "turn_context":
                self._model = self._model or payload.get("model")
            case "compacted":
                self._compact(payload, self._is_inherited(line))
                self._ready_at = time

    def _take_input(self, item: dict[str, Any]) -> None:
        self.close_reply()
        if item.get("type") == "additional_tools":
            self._flush()
            self._tools += _tools_in([item])
        kind = item.get("type") or "message"
        if kind not in _INPUT_KINDS and not is_result(item):
            self._warn(f"items of the unknown type {kind!r:.60} are taken for input, and are in no reply")
        for message in responses.read_items([item]):
            self._inputs.append(replace(message, exit_code=self._exit_codes.pop(message.call_id or "", None)))

    def _take_model_item(self, line: dict[str, Any], time: float | None) -> None:
        is_summary = bool(dig(line, "metadata", "compaction_output"))
        answers = dig(line, "metadata", "sampled_through_sequence")
        reply = self._reply
        if reply and not reply.closed and reply.answers != answers:  # the stream broke, and this is the retry
            reply.broke_off = reply.closed = True
        if reply is None or reply.closed or reply.is_summary != is_summary:
            if reply and self._is_mid_task and not (self._inputs or is_summary or reply.broke_off):
                reply.paused = True  # the model said `end_turn: false`
            self._flush()
            self._exit_codes.clear()
            reply = self._reply = _ItemRun(self._ready_at, answers, is_summary=is_summary)
            self._ready_at = None
            reply.is_inherited = self._is_inherited(line)
            reply.usage, reply.ended = self._early_usage or (None, None)
            self._early_usage = None
        reply.items.append(line["payload"])
        self._is_mid_task = True
        if reply.usage is None:
            reply.ended = time

    def _is_inherited(self, line: dict[str, Any]) -> bool:
        return bool(line.get("ordinal", 0) < (self.meta.get("subagent_history_start_ordinal") or 0))

    def _take_event(self, event: dict[str, Any], time: float | None) -> None:
        match event.get("type"):
            case "token_count" if not self._has_usage_records:
                self._take_usage(dig(event, "info", "last_token_usage"), time)
            case "exec_command_end":
                self._exit_codes[event["call_id"]] = event.get("exit_code")
            case "item_completed" if dig(event, "item", "type") == "CommandExecution":
                self._exit_codes[event["item"]["id"]] = event["item"].get("exit_code")
            case "task_started" | "task_complete" | "turn_aborted" | "error" as kind:
                if self._reply and not self._reply.closed and self._reply.usage is None:
                    self._reply.broke_off = kind in ("turn_aborted", "error") or bool(event.get("error"))
                self.close_reply()
                self._ready_at, self._early_usage, self._is_mid_task = time, None, False

    def _take_usage(self, counts: Any, time: float | None) -> None:
        names = "input", "output", "cached_input", "cache_write_input", "reasoning_output"
        usage = Usage(*(count_in(counts, f"{name}_tokens") for name in names))
        usage = with_all_reasoning(usage, count_in(counts, "total_tokens"))
        if usage == Usage():
            return
        if self._reply and self._reply.usage is None:
            self._reply.usage = usage
            self.close_reply()
        else:  # early releases write a reply's items only after its usage
            self._early_usage = usage, time

    def close_reply(self) -> None:
        if self._reply:
            self._reply.closed = True

    def _flush(self) -> None:
        if reply := self._reply:
            turn, transcript = reply.turn(), self._transcript
            if reply.is_summary:
                if not reply.is_inherited and not reply.broke_off:
                    transcript.side_call(turn, transcript.messages)
            elif reply.is_inherited or (reply.broke_off and not _has_client_work(turn.parts)):
                transcript.add(turn.as_message())
            else:
                transcript.reply(replace(turn, tools=self._tools if self._tools != self._stored_tools else None))
                self._stored_tools = self._tools
            _join_last_replies(transcript.messages)
        self._transcript.add(*self._inputs)
        self._reply, self._inputs = None, []

    def _compact(self, payload: dict[str, Any], is_inherited: bool) -> None:
        message = payload.get("message") or ""
        summary = message.partition("\n")[2] if message.startswith(_SUMMARY_PREAMBLE) else message
        reply = self._reply
        if reply and not self._inputs and summary.strip() and reply.turn().text.strip() == summary.strip():
            reply.is_summary = True
        logged = bool(reply and reply.is_summary)
        self._flush()
        transcript = self._transcript
        history = objects(payload, "replacement_history")
        usage = self._early_usage[0] if self._early_usage else None
        sealed = [item for item in history if item.get("type") in _COMPACTION_KINDS][-1:]
        if not logged and not is_inherited:
            if summary:
                transcript.side_call(Turn((Text(summary),), usage=usage, rebuilt=True), transcript.messages)
            elif sealed:  # the provider compacted the history
                transcript.side_call(_ItemRun(None, None, items=sealed, usage=usage).turn(), transcript.messages)
        self._early_usage = None
        if payload.get("replacement_history") is not None:
            transcript.messages, self._tools = self._system + responses.read_items(history), _tools_in(history)
        else:
            prompts = [earlier for earlier in transcript.messages if earlier.role in ("system", "user")]
            kept = [prompt for prompt in prompts if not prompt.text.startswith(_SUMMARY_PREAMBLE)]
            transcript.messages = [*kept, Message("user", message)]

    def trajectory(self) -> Trajectory:
        self._flush()
        spawn = dig(self.meta, "source", "subagent", "thread_spawn")
        return Trajectory(
            self._transcript.turns,
            model=self._model,
            agent="codex",
            session=self.meta.get("id"),
            parent_session=dig(spawn, "parent_thread_id") or self.meta.get("parent_thread_id"),
            trailing=self._transcript.trailing,
        )


def _tools_in(items: Sequence[dict[str, Any]]) -> tuple[Tool, ...]:
    lists = [objects(item, "tools") for item in items if item.get("type") == "additional_tools"]
    return tuple(tool_of(tool) for tools in lists for tool in tools)


def _join_last_replies(history: list[Message]) -> None:
    """With nothing between them, two replies are one run of items on the wire."""
    if len(history) > 1 and history[-2].role == history[-1].role == "assistant":
        first, second = history[-2:]
        history[-2:] = [
            Message(
                "assistant",
                first.text + second.text,
                first.calls + second.calls,
                attachments=first.attachments + second.attachments,
            )
        ]


def _is_bare_header(record: dict[str, Any]) -> bool:
    return {"id", "timestamp"} <= record.keys() <= {"id", "timestamp", "instructions", "git"}


def _enveloped(record: dict[str, Any]) -> dict[str, Any]:
    """The first releases write the header and the items bare."""
    if "payload" in record or record.get("type") in ("session_meta", "response_item", "compacted", "event_msg", None):
        return {"type": "session_meta", "payload": record} if _is_bare_header(record) else record
    return {"type": "response_item", "payload": record}


def _recognises(record: dict[str, Any]) -> bool:
    if record.get("record_type") == "state" or (_is_bare_header(record) and "instructions" in record):
        return True
    return record.get("type") in ("session_meta", "response_item") and "payload" in record


def _rollouts(file: LogFile) -> list[tuple[dict[str, Any], list[LogLine]]]:
    """Each header with its lines."""
    rollouts: list[tuple[dict[str, Any], list[LogLine]]] = []
    ancestors: set[str] = set()
    is_bare = False
    for line in lines_of(file):
        # What is left of a line lacks its payload, as a bare item does.
        is_bare = is_bare if line.damage else "payload" not in line.record
        record = _enveloped(line.record) if is_bare else line.record
        if record.get("type") == "session_meta" and not line.damage:
            meta = record["payload"]
            if not rollouts or meta.get("id") not in ancestors:  # a fork repeats the headers of its ancestors
                rollouts.append((meta, []))
                ancestors = set()
            ancestors |= {meta.get("forked_from_id")} - {None}
        elif not rollouts:
            rollouts.append(({}, []))
        rollouts[-1][1].append(line._replace(record=record))
    return rollouts


def _read(file: LogFile) -> Iterator[Trajectory]:
    for meta, lines in _rollouts(file):
        rollout = _Rollout(meta, file)
        for line in lines_that_count(lines, file):
            file.line = line.number
            if not line.damage:
                rollout.take(line.record)
            elif is_result(item_of(line)):
                rollout.close_reply()
        yield rollout.trajectory()


READER = Reader(
    name="codex",
    recognises=_recognises,
    read=_read,
    marks=rb'"type"\s*:\s*"session_meta"',
    after_preamble=True,
    one_record_a_line=True,
)
