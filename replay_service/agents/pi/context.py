"""The history that pi builds from its session entries, and the replies among them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.agents.common.lost_lines import OTHER, UNKNOWN, UNREAD_REPLY, LogLine, Meaning
from replay_service.agents.common.values import dig, moment_of, seconds_of, timing_of, tools_of
from replay_service.dialects.base import count_in, objects, text_of, with_all_reasoning
from replay_service.files.history import Transcript
from replay_service.files.records import LogFile
from replay_service.trajectory import Message, Part, Reasoning, Text, Tool, ToolCall, Turn, Usage

# pi's wording on the wire.
_COMPACTED = (
    "The conversation history before this point was compacted into the following summary:\n\n<summary>\n{}\n</summary>"
)
_BRANCH_LEFT = (
    "The following is a summary of a branch that this conversation came back from:\n\n<summary>\n{}</summary>"
)
_KEPT_CHARACTERS = 80_000  # pi's default `keepRecentTokens`, at its own four characters a token
_FAILED = ("error", "aborted", "pending")
_NO_MODELS = ("delivery-mirror", "gateway-injected")  # a harness files its own notices as replies by these
_PROMPTS = ("user", "custom", "hookMessage", "bashExecution", "custom_message", "branch_summary")


@dataclass(frozen=True)
class SessionEntry:
    line: int | None
    id: Any
    record: dict[str, Any]

    @property
    def role(self) -> Any:
        return dig(self.record, "message", "role") or self.record.get("type")

    @property
    def is_reply(self) -> bool:
        """Whether it is a model's, and finished."""
        message = self.record.get("message")
        return (
            self.role == "assistant"
            and dig(message, "stopReason") not in _FAILED
            and dig(message, "model") not in _NO_MODELS
        )


def meaning_of(line: LogLine) -> Meaning:
    message = line.record.get("message")
    role = dig(message, "role") or line.record.get("type")
    is_message = line.record.get("type") == "message"
    if not line.damage and dig(message, "stopReason") and not (is_message and role == "assistant"):
        return UNREAD_REPLY
    if role == "assistant":
        return Meaning("reply", [block.get("id") for block in _calls_in(message)])
    if role == "toolResult":
        return Meaning("result", [dig(message, "toolCallId")])
    if role in _PROMPTS or (line.damage and role in ("compaction", "context_edit", "session")):
        return Meaning("prompt")
    return UNKNOWN if line.damage and role in (None, "message") else OTHER


class PiContext:
    def __init__(self, file: LogFile) -> None:
        self._file = file
        self.transcript = Transcript()
        self.model: str | None = None
        self._history: list[tuple[int, Message]] = []  # each with the position of its entry
        self._positions: dict[Any, int] = {}
        self._position = 0
        self._tools: tuple[Tool, ...] | None = None
        self._unanswered: list[str] = []
        self._failed_calls: set[str] = set()
        self._api = ""

    def play(self, entries: Sequence[SessionEntry]) -> None:
        dropped = _dropped_replies(entries)
        for self._position, entry in enumerate(entries):
            self._file.line = entry.line
            self._positions[entry.id] = self._position
            if self._position not in dropped and dig(entry.record, "message", "model") not in _NO_MODELS:
                self._take(entry.record)
        self.transcript.messages = [message for _, message in self._history]

    def _take(self, entry: dict[str, Any]) -> None:
        match entry.get("type"):
            case "message":
                self._take_message(entry["message"], entry)
            case "custom_message":
                self._add_user(text_of(entry.get("content")))
            case "branch_summary" if entry.get("summary"):
                self._add_user(_BRANCH_LEFT.format(entry["summary"]))
            case "compaction":
                self._compact(entry)
            case "context_edit":
                self._edit(self._positions.get(entry["targetId"]), entry.get("replacement"))
            case kind if dig(entry, "message", "role"):
                self._file.warn(f"a message in an entry of the unknown type {kind!r:.60} was left out")

    def _take_message(self, message: dict[str, Any], entry: dict[str, Any]) -> None:
        match message["role"]:
            case "assistant":
                self._reply(message, entry)
            case "toolResult":
                self._add_result(message)
            case "user" | "custom" | "hookMessage":
                self._add_user(text_of(message.get("content")))
            case "bashExecution" if not message.get("excludeFromContext"):
                self._add_user(_shell_text(message))
            case "system":
                if not self._history:
                    self._tools = tools_of(message.get("toolsAdded"))
                pieces = [text_of(message.get("content")), *(message.get("sections") or {}).values()]
                self._add(Message("system", "\n\n".join(filter(None, pieces))))
            case role if role != "bashExecution":
                self._file.warn(f"a message with the unknown role {role!r:.60} was left out")

    def _add(self, message: Message) -> None:
        self._history.append((self._position, message))

    def _add_user(self, text: str) -> None:
        self._answer_open_calls()
        self._add(Message("user", text))

    def _answer_open_calls(self) -> None:
        for call_id in self._unanswered:
            self._add(Message("tool", "No result provided", call_id=call_id, is_error=True))
        self._unanswered = []

    def _add_result(self, message: dict[str, Any]) -> None:
        call_id = _call_id(message["toolCallId"], self._api)
        if call_id in self._unanswered:
            self._unanswered.remove(call_id)
        elif message["toolCallId"] in self._failed_calls:
            return
        content = message.get("content")
        blocks = [{"text": content}] if isinstance(content, str) else objects(message, "content")
        text = "\n".join(block["text"] for block in blocks if "text" in block)
        if self._api == "openai-completions" and not text.strip():
            text = "(see attached image)" if any("text" not in block for block in blocks) else "(no tool output)"
        self._add(Message("tool", text, call_id=call_id, is_error=message.get("isError")))

    def _reply(self, message: dict[str, Any], entry: dict[str, Any]) -> None:
        if message.get("stopReason") in _FAILED:
            self._failed_calls = {block.get("id", "") for block in _calls_in(message)}
            return
        if self._unanswered:
            self._file.warn(f"the result of tool call {self._unanswered[0]} is missing")
        elif self._history and self._history[-1][1].role == "assistant":
            self._file.warn("this reply follows another, and the log does not show what made pi ask again")
        self._api = message.get("api") or ""
        self.model = self.model or message.get("model")
        self.transcript.messages = [message for _, message in self._history]
        turn = self.transcript.reply(replace(_turn(message, entry, self._file), tools=self._tools))
        self._tools = None
        self._unanswered = [call.id for call in turn.calls]
        if turn.calls or turn.text.strip():  # pi sends no empty assistant message
            self._add(turn.as_message())

    def _compact(self, entry: dict[str, Any]) -> None:
        if (first_kept := entry.get("firstKeptEntryId", entry.get("firstKeptEntryIndex"))) is None:
            start = self._estimated_cut()
        else:
            start = self._positions.get(first_kept, self._position)
        system = [item for item in self._history if item[1].role == "system"][:1]
        kept = [item for item in self._history if item[0] >= start and item[1].role != "system"]
        # Position -1: the next compaction replaces this summary, whatever else it keeps.
        self._history = [*system, (-1, Message("user", _COMPACTED.format(entry["summary"]))), *kept]

    def _estimated_cut(self) -> int:
        """Where pi cuts by default: at the first message, other than a tool result, within its budget."""
        size, cut = 0, None
        for position, message in reversed(self._history):
            if message.role in ("user", "assistant") and position >= 0:
                cut = position
            size += len(message.text) + sum(len(call.name) + len(call.arguments) for call in message.calls)
            if size >= _KEPT_CHARACTERS and cut is not None:
                break
        return cut or 0

    def _edit(self, target: int | None, replacement: dict[str, Any] | None) -> None:
        edited = []
        for position, message in self._history:
            if position != target:
                edited.append((position, message))
            elif replacement is not None:
                edited.append((position, replace(message, text=text_of(replacement["content"]))))
            elif message.calls:
                self._failed_calls, self._unanswered = set(self._unanswered), []
        self._history = edited


def _dropped_replies(entries: Sequence[SessionEntry]) -> set[int]:
    """Those that pi took back to ask again: an empty one, one that it edited out, or one cut by a full context."""
    dropped, idle, is_taken_back = set(), None, False
    for position, entry in enumerate(entries):
        if entry.is_reply:
            if idle is not None and is_taken_back:
                dropped.add(idle)
            message = entry.record["message"]
            idle = None if _calls_in(message) else position
            is_taken_back = not _has_text(message.get("content"))
        elif entry.role in _PROMPTS:
            idle = None
        elif idle is not None and entry.role == "compaction":
            is_taken_back = is_taken_back or entries[idle].record["message"].get("stopReason") == "length"
        elif idle is not None and entry.role == "context_edit" and entry.record.get("replacement") is None:
            is_taken_back = is_taken_back or entry.record.get("targetId") == entries[idle].id
    return dropped


def _has_text(content: Any) -> bool:
    texts = [dig(block, "text") for block in content] if isinstance(content, list) else [content]
    return any(isinstance(text, str) and text.strip() for text in texts)


def _calls_in(message: Any) -> list[dict[str, Any]]:
    content = dig(message, "content")
    return [block for block in content if dig(block, "type") == "toolCall"] if isinstance(content, list) else []


def _call_id(recorded: str, api: str) -> str:
    """On the Responses API pi appends the item's id to the call's."""
    return recorded.partition("|")[0] if "responses" in api else recorded


def _turn(message: dict[str, Any], entry: dict[str, Any], file: LogFile) -> Turn:
    content, cut = message.get("content"), message.get("stopReason") == "length"
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else objects(message, "content")
    parts: list[Part] = []
    rebuilt = False
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            parts.append(Text(block["text"]))
        elif block["type"] == "thinking":
            parts.append(Reasoning(block["thinking"], _signature(block), bool(block.get("redacted"))))
        elif block["type"] == "toolCall":
            raw = entry.get("rawArguments", {}).get(index) or block.get("partialArgs") or block.get("partialJson")
            if not _spells(raw, block.get("arguments"), cut):
                raw, rebuilt = jsontext.arguments_text(block.get("arguments")), True
            parts.append(ToolCall(_call_id(block["id"], message.get("api") or ""), block["name"], str(raw)))
        else:  # in pi's own form, which no API would take
            file.warn(f"a block of the unknown type {block['type']!r:.60} was left out of this reply")
            rebuilt = True
    timing = timing_of(
        seconds_of(message.get("timestamp")),
        ended=moment_of(entry.get("timestamp")),
        duration=seconds_of(message.get("durationMs")),
    )
    return Turn(tuple(parts), "length" if cut else "stop", _usage(message.get("usage")), rebuilt=rebuilt, timing=timing)


def _spells(raw: Any, arguments: Any, cut: bool) -> bool:
    """Whether the streamed text is the whole of what pi parsed: a log can lack some deltas."""
    if not isinstance(raw, str):
        return False
    try:
        return bool(jsontext.loads(raw) == arguments)
    except ValueError:
        return cut


def _signature(block: dict[str, Any]) -> str | None:
    """The field also serves for the name of the Chat field that held the text, and for a whole Responses item."""
    signature: str | None = block.get("thinkingSignature")
    if not signature or signature in ("reasoning", "reasoning_content", "reasoning_text"):
        return None
    if signature.startswith(("{", "[")):
        signature = dig(jsontext.loads(signature), "encrypted_content")
    return signature


def _usage(usage: Any) -> Usage | None:
    read, written = count_in(usage, "cacheRead"), count_in(usage, "cacheWrite")
    prompt, completion = count_in(usage, "input") + read + written, count_in(usage, "output")
    counts = Usage(prompt, completion, read, written, count_in(usage, "reasoning"))
    return with_all_reasoning(counts, count_in(usage, "totalTokens")) if prompt or completion else None


def _shell_text(message: dict[str, Any]) -> str:
    """A command that the user ran with `!`."""
    output = f"```\n{message['output']}\n```" if message.get("output") else "(no output)"
    text = f"Ran `{message['command']}`\n{output}"
    if message.get("cancelled"):
        text += "\n\n(command cancelled)"
    elif message.get("exitCode"):
        text += f"\n\nCommand exited with code {message['exitCode']}"
    if message.get("truncated") and message.get("fullOutputPath"):
        text += f"\n\n[Output truncated. Full output: {message['fullOutputPath']}]"
    return text
