"""Codex's `rollout-*.jsonl`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig, moment_of, timing_of
from replay_service.dialects import responses
from replay_service.dialects.base import count_in, objects
from replay_service.files.history import Transcript
from replay_service.files.records import LogFile
from replay_service.trajectory import Message, Text, Trajectory, Turn, Usage

_SUMMARY_PREAMBLE = "Another language model started"  # one line, then the summary as the model wrote it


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
    is_summary: bool = False
    is_inherited: bool = False  # copied from the parent into a forked sub-agent's rollout

    def turn(self) -> Turn:
        parts = responses.read_parts(self.items)
        timing = timing_of(self.started, ended=self.ended)
        return Turn(parts, usage=self.usage, timing=timing)


class _Rollout:
    def __init__(self, meta: dict[str, Any]) -> None:
        self.meta = meta
        self._model: str | None = None
        self._transcript = Transcript()
        instructions = dig(meta, "base_instructions", "text")
        self._system = [Message("system", instructions)] if instructions else []
        self._transcript.add(*self._system)
        # The newest reply, and the inputs since: its usage can still come after them.
        self._reply: _ItemRun | None = None
        self._inputs: list[Message] = []
        self._ready_at: float | None = None
        self._early_usage: tuple[Usage, float | None] | None = None
        self._total_usage: Any = None
        self._has_usage_records = False
        self._exit_codes: dict[str, int | None] = {}

    def take(self, line: dict[str, Any]) -> None:
        payload, time = line.get("payload") or {}, moment_of(line.get("timestamp"))
        match line.get("type"):
            case "response_item" if responses.is_model_item(payload):
                self._take_model_item(line, time)
            case "response_item":
                self._close()
                self._ready_at = time
                for message in responses.read_items([payload]):
                    self._inputs.append(replace(message, exit_code=self._exit_codes.pop(message.call_id or "", None)))
            case "token_usage_record":
                self._has_usage_records = True
                self._take_usage(payload.get("usage"), time)
            case "event_msg":
                self._take_event(payload, time)
            case "turn_context":
                self._model = self._model or payload.get("model")
            case "compacted":
                self._compact(payload)
                self._ready_at = time

    def _take_model_item(self, line: dict[str, Any], time: float | None) -> None:
        is_summary = bool(dig(line, "metadata", "compaction_output"))
        answers = dig(line, "metadata", "sampled_through_sequence")
        reply = self._reply
        if reply and not reply.closed and reply.answers != answers:  # the stream broke, and this is the retry
            reply.broke_off = reply.closed = True
        if reply is None or reply.closed or reply.is_summary != is_summary:
            self._flush()
            self._exit_codes.clear()
            reply = self._reply = _ItemRun(self._ready_at, answers, is_summary=is_summary)
            self._ready_at = None
            reply.is_inherited = line.get("ordinal", 0) < (self.meta.get("subagent_history_start_ordinal") or 0)
            reply.usage, reply.ended = self._early_usage or (None, None)
            self._early_usage = None
        reply.items.append(line["payload"])
        if reply.usage is None:
            reply.ended = time

    def _take_event(self, event: dict[str, Any], time: float | None) -> None:
        match event.get("type"):
            case "token_count" if not self._has_usage_records:
                # The event is also sent for rate limits alone, and then repeats the last figures.
                if (total := dig(event, "info", "total_token_usage")) != self._total_usage and total:
                    self._total_usage = total
                    self._take_usage(dig(event, "info", "last_token_usage"), time)
            case "exec_command_end":
                self._exit_codes[event["call_id"]] = event.get("exit_code")
            case "item_completed" if dig(event, "item", "type") == "CommandExecution":
                self._exit_codes[event["item"]["id"]] = event["item"].get("exit_code")
            case "task_started" | "task_complete" | "turn_aborted" | "error" as kind:
                if self._reply and not self._reply.closed and self._reply.usage is None:
                    self._reply.broke_off = kind in ("turn_aborted", "error") or bool(event.get("error"))
                self._close()
                self._ready_at, self._early_usage = time, None

    def _take_usage(self, counts: Any, time: float | None) -> None:
        names = "input", "output", "cached_input", "cache_write_input", "reasoning_output"
        usage = Usage(*(count_in(counts, f"{name}_tokens") for name in names))
        if usage == Usage():
            return
        if self._reply and self._reply.usage is None:
            self._reply.usage = usage
            self._close()
        else:  # early releases write a reply's items only after its usage
            self._early_usage = usage, time

    def _close(self) -> None:
        if self._reply:
            self._reply.closed = True

    def _flush(self) -> None:
        if reply := self._reply:
            turn, transcript = reply.turn(), self._transcript
            if reply.is_summary:
                if not reply.is_inherited and not reply.broke_off:
                    transcript.side_call(turn, transcript.messages)
            elif reply.is_inherited or (reply.broke_off and not turn.calls):
                transcript.add(turn.as_message())
            else:
                transcript.reply(turn)
            _join_last_replies(transcript.messages)
        self._transcript.add(*self._inputs)
        self._reply, self._inputs = None, []

    def _compact(self, payload: dict[str, Any]) -> None:
        message = payload.get("message") or ""
        summary = message.partition("\n")[2] if message.startswith(_SUMMARY_PREAMBLE) else message
        reply = self._reply
        if reply and not self._inputs and summary.strip() and reply.turn().text.strip() == summary.strip():
            reply.is_summary = True
        logged = bool(reply and reply.is_summary)
        self._flush()
        transcript = self._transcript
        if summary and not logged:
            usage = self._early_usage[0] if self._early_usage else None
            transcript.side_call(Turn((Text(summary),), usage=usage, rebuilt=True), transcript.messages)
        self._early_usage = None
        if payload.get("replacement_history") is not None:
            transcript.messages = self._system + responses.read_items(objects(payload, "replacement_history"))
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


def _read(file: LogFile) -> Iterator[Trajectory]:
    run = None
    ancestors: set[str] = set()
    for line in file.records():
        if line.get("type") == "session_meta":
            meta = line["payload"]
            if run is None or meta.get("id") not in ancestors:  # a fork repeats the headers of its ancestors
                if run:
                    yield run.trajectory()
                run, ancestors = _Rollout(meta), set()
            ancestors |= {meta.get("forked_from_id")} - {None}
        else:
            run = run or _Rollout({})
            run.take(line)
    if run:
        yield run.trajectory()


READER = Reader(
    name="codex",
    recognises=lambda record: record.get("type") in ("session_meta", "response_item") and "payload" in record,
    read=_read,
    marks=rb'"type"\s*:\s*"session_meta"',
    after_preamble=True,
)
