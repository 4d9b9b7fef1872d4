"""The history that Claude Code builds from one conversation's lines, and the replies among them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from msgspec.structs import astuple, replace

from replay_service.agents.claude_code.replies import blocks_in
from replay_service.agents.common.values import dig, moment_of, timing_of, tools_of
from replay_service.dialects import messages
from replay_service.dialects.base import objects, text_of
from replay_service.files.history import Transcript
from replay_service.files.records import LogFile
from replay_service.trajectory import Message, Turn, Usage

_RESUME_PROMPT = "Your response above was cut off mid-stream"


@dataclass
class LineGroup:
    """All the lines of one reply, or any other single line."""

    number: int | None
    lines: list[dict[str, Any]]


def blocks_of(step: LineGroup) -> list[dict[str, Any]]:
    return [block for line in step.lines for block in blocks_in(line)]


class Requests:
    """Recent releases log each request as hashes, and in full those messages that the other lines do not give."""

    def __init__(self) -> None:
        self.by_id: dict[str | None, dict[str, Any]] = {}
        self.shapes: dict[str | None, dict[str, Any]] = {}
        self.blobs: dict[str, dict[str, Any]] = {}

    def take(self, line: dict[str, Any]) -> None:
        match line.get("type"):
            case "api-request":
                self.by_id[line["id"]] = line
            case "api-request-shape":
                self.shapes[line["shapeHash"]] = line["shape"]
            case "api-request-blob":
                self.blobs[line["hash"]] = line["message"]

    def restore_calls(self, steps: Sequence[LineGroup]) -> None:
        """A line may hold a call with arguments that Claude Code added for itself. The next request has it without."""
        replies = [step for step in steps if step.lines[0].get("type") == "assistant"]
        for reply, following in pairwise(replies):
            tail = self.by_id.get(following.lines[0].get("requestRef"), {}).get("tail") or ()
            sent = [blob for blob in map(self.blobs.get, tail) if blob and blob["role"] == "assistant"]
            blocks = objects(sent[-1], "content") if sent and isinstance(sent[-1]["content"], list) else []
            inputs = {block["id"]: block["input"] for block in blocks if block.get("type") == "tool_use"}
            for block in blocks_of(reply) if inputs else ():
                if block.get("id") in inputs:
                    block["input"] = inputs[block["id"]]


class ClaudeContext:
    def __init__(self, requests: Requests) -> None:
        self.transcript = Transcript()
        self.model: str | None = None
        self.trailing: tuple[Message, ...] = ()
        self._requests = requests
        self._shape: dict[str, Any] = {}
        self._system: list[Message] = []
        self._history: list[Message] = []
        # What came since the last reply goes out as one message: the results, then all text.
        self._results: list[Message] = []
        self._texts: list[str] = []
        self._ready_at: float | None = None

    def play(self, steps: Sequence[LineGroup], file: LogFile) -> None:
        self._requests.restore_calls(steps)
        preserved: list[LineGroup] = []
        for position, step in enumerate(steps):
            file.line, line = step.number, step.lines[0]
            if line.get("subtype") == "compact_boundary":
                self._history, self._results, self._texts = [], [], []
                preserved = _preserved(steps[:position], line.get("compactMetadata"))
            elif line.get("type") == "assistant" and _is_finished_call(step, steps[position + 1 : position + 4]):
                self._reply(step)
            else:
                self._add(step)
            if line.get("isCompactSummary"):
                for kept in preserved:
                    self._add(kept)
                preserved, self._ready_at = [], moment_of(line.get("timestamp"))
        self.transcript.messages = [*self._system, *self._history, *self._pending()]
        self.trailing = self.transcript.trailing

    def _add(self, step: LineGroup) -> None:
        line = step.lines[0]
        match line.get("type"):
            case "user":
                self._ready_at = moment_of(line.get("timestamp"))
                for message in messages.read_message(line["message"]):
                    if message.role == "tool":
                        self._results.append(message)
                    else:
                        self._texts.append(message.text)
            case "assistant" if not line.get("isApiErrorMessage"):
                self._history += [*self._pending(), _turn(step).as_message()]
            case "system" if line.get("subtype") == "local_command":
                self._texts.append(line["content"])
            case "attachment" if line.get("renderedRole") == "user":
                self._texts += [text_of(block.get("content")) for block in objects(line, "rendered")]

    def _pending(self) -> list[Message]:
        pending = self._results + ([Message("user", "".join(self._texts))] if self._texts else [])
        self._results, self._texts = [], []
        return pending

    def _reply(self, step: LineGroup) -> None:
        request = self._requests.by_id.get(step.lines[0].get("requestRef"), {})
        self._extend_history(request)
        started = moment_of(request.get("timestamp")) or self._ready_at
        turn = replace(_turn(step), timing=timing_of(started, ended=moment_of(step.lines[-1].get("timestamp"))))
        shape = self._requests.shapes.get(request.get("shapeHash"), self._shape)
        if shape is not self._shape:  # as when a search has loaded more tools
            self._shape, turn = shape, replace(turn, tools=tools_of(shape.get("tools")))
            self._system = [Message("system", text_of([block])) for block in objects(shape, "system")]
        self.model = self.model or step.lines[0].get("requestedModel") or step.lines[0]["message"].get("model")
        self.transcript.messages = self._system + self._history
        self._history.append(self.transcript.reply(turn).as_message())
        self._ready_at = None

    def _extend_history(self, request: dict[str, Any]) -> None:
        """With the request's own messages wherever the log has them, as those hold the injected context."""
        pending = self._pending()
        tail = [self._requests.blobs.get(digest) for digest in request.get("tail") or ()]
        if request.get("keep") == 0 and tail and all(tail):
            self._history = [message for blob in tail if blob for message in messages.read_message(blob)]
            return
        reminders: list[Message] = []
        while tail and (blob := tail.pop()):
            if blob["role"] != "system":
                pending = messages.read_message(blob) if blob["role"] == "user" else pending
                break
            reminders[:0] = messages.read_message(blob)
        self._history += pending + reminders


def _is_finished_call(step: LineGroup, following: Sequence[LineGroup]) -> bool:
    """Claude Code writes some assistant lines itself, and files a broken stream as if it had ended well."""
    line = step.lines[0]
    if line.get("isApiErrorMessage") or line["message"].get("model") == "<synthetic>":
        return False
    after = next((other.lines[0] for other in following if other.lines[0].get("type") in ("user", "assistant")), {})
    broke_off = after.get("isMeta") and text_of(dig(after, "message", "content")).startswith(_RESUME_PROMPT)
    return not broke_off or bool(_turn(step).calls)


def _turn(step: LineGroup) -> Turn:
    logged = [line["message"] for line in step.lines]
    stop_reason = next(filter(None, (message.get("stop_reason") for message in reversed(logged))), None)
    turn = messages.read_reply({"content": blocks_of(step), "stop_reason": stop_reason}) or Turn(())
    # Each line repeats the usage, as far as the stream had come.
    usages = [astuple(usage) for message in logged if (usage := messages.read_usage(message.get("usage")))]
    usage = Usage(*map(max, zip(*usages, strict=True))) if usages else None
    return replace(turn, usage=usage, rebuilt=turn.rebuilt or bool(turn.calls))


def _preserved(earlier: Sequence[LineGroup], metadata: Any) -> list[LineGroup]:
    """The steps that a compaction keeps after its summary."""
    if uuids := dig(metadata, "preservedMessages", "uuids"):
        return [step for step in earlier if any(line["uuid"] in uuids for line in step.lines)]
    position = {line["uuid"]: at for at, step in enumerate(earlier) for line in step.lines}
    head, tail = (position.get(dig(metadata, "preservedSegment", end)) for end in ("headUuid", "tailUuid"))
    return [] if head is None or tail is None else list(earlier[head : tail + 1])
