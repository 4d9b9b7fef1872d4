"""What is particular to one agent or harness. Every field but the name is optional."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

from replay_service.agents.common.harness import Harness
from replay_service.agents.common.playing import Playing
from replay_service.agents.common.reader import Reader
from replay_service.trajectory import Message, Trajectory, Turn

EXIT_CODE = r"(-?\d{1,10})"
ENDING_CHARACTERS = 100  # of a tool's result, in which a closing status line is looked for


class ToolStatus(NamedTuple):
    ok: bool
    code: int | None = None

    @classmethod
    def of_exit(cls, code: int | str) -> "ToolStatus":
        return cls(int(code) == 0, int(code))

    def __str__(self) -> str:
        return f"exit {self.code}" if self.code is not None else "ok" if self.ok else "error"


SUCCEEDED, FAILED = ToolStatus(True), ToolStatus(False)
StatusReader = Callable[[Message, str], ToolStatus | None]  # given a result, and its tool's name in lower case


@dataclass(frozen=True)
class LoggedTrial:
    """What a job's folder says about the logs of one trial."""

    logs: Path  # its `agent` folder
    instance_id: str
    reward: float | None = None
    rewards: Mapping[str, float] = field(default_factory=dict)  # by name
    task_set: str | None = None  # as in `Trajectory`
    failure: str | None = None  # why it did not run to a verdict
    durations: tuple[float | None, ...] = ()  # of each model call
    timed_out: bool = False  # the harness stopped the agent
    marker_wins: bool = False  # an id in the prompt comes before `instance_id`


class Neighbours(Protocol):
    """The files that are loaded together."""

    def __contains__(self, path: Path) -> bool: ...

    def grouped(self, key: Callable[[Path], object]) -> Mapping[object, list[Path]]:
        """The files by `key`, which is called once for each."""

    def log_in(self, folder: Path) -> Path | None:
        """One of the files right in `folder` that holds a run."""

    def reader_of(self, path: Path) -> Reader | None:
        """None for a file that is no log, or a damaged one."""

    def runs_in(self, path: Path) -> list[Trajectory]:
        """Empty for a file that is no log, or a damaged one."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Profile:
    name: str  # as in `Trajectory.agent`
    hosts_agents: bool = False  # a harness or a format, whose logs hold any agent's text

    # Its logs
    readers: tuple[Reader, ...] = ()
    ignored_folders: tuple[str, ...] = ()
    trial_of: Callable[[Path], LoggedTrial | None] | None = None  # given a log
    # Given any log, another file that holds the same run better.
    better_log: Callable[[Path, Reader, LoggedTrial | None, Neighbours], Path | None] | None = None

    harness: Harness | None = None  # set if it runs trials and scores them

    # How its requests are recognised
    user_agents: tuple[str, ...] = ()  # how its User-Agent starts
    session_headers: tuple[str, ...] = ()
    telemetry_routes: tuple[str, ...] = ()  # patterns for whole paths. Calls to them are relayed, and not recorded

    # What it adds to the user's words
    injected_tags: tuple[str, ...] = ()  # `<tag>...</tag>`
    unwrappers: tuple[Callable[[str], str], ...] = ()  # each takes another addition off a user message
    volatile_lines: tuple[str, ...] = ()  # patterns for the start of a line that changes with date or directory
    volatile_text: tuple[str, ...] = ()  # patterns for any other text that changes from run to run
    task_templates: tuple[str, ...] = ()  # patterns for its first message, whose group is the task
    opening_marks: tuple[str, ...] = ()  # patterns that give it away at the start of an early message
    compaction_marks: tuple[str, ...] = ()  # patterns for the words with which it brings a summary into a history
    keeps_empty_replies: bool = False  # a stream that was cut may leave an empty reply in its history
    volatile_fields: tuple[str, ...] = ()  # the names of request or item fields that change from run to run
    handles: tuple[str, ...] = ()  # patterns whose group is a handle that it makes up, in a result and in a call
    # What its log does not hold as it was sent, and is therefore no difference. The words, with those of other sources:
    #   prompts      anything but the replies and the tools' statuses     request     more than a side call's words
    #   system       the whole system prompt: it has parts, or none       results     a result for every call
    #   output       tools' output, as the model got it                   old output  that before the last turn's
    #   boundaries   where one message ends, and the space around it      attachments images, where it has none
    #   echo         how the agent trims and mends a reply that it sends back
    #   rewrites     what the agent would have sent without a compaction or a cut stream
    #   tools, tool settings, model name, options, fields, field NAME, key order
    log_lacks: frozenset[str] = frozenset()

    # How it shows a tool's output and status
    output_starts: tuple[str, ...] = ()  # patterns for a user message that carries a tool's output
    user_messages_are_output: bool = False  # all of them, once the run is under way
    quoted_output: tuple[str, ...] = ()  # patterns for the tool output that one of its prompts quotes
    command_in: Callable[[str], str | None] | None = None  # the commands in a reply's text, where it has no tools
    status_readers: tuple[StatusReader, ...] = ()
    file_tools: frozenset[str] = frozenset()  # their output is a file's text, which other agents' patterns could fit
    silent_success: Mapping[str, ToolStatus] = field(default_factory=dict)  # by tool: a result that states no status
    failure_endings: tuple[str, ...] = ()  # patterns for a closing line that it adds to a failed command only

    playing: Playing = field(default_factory=Playing)  # what its tools do, for the player

    # Given the last recorded turn, a reply on which the agent stops. Without it, that is an empty one.
    closing_turn: Callable[[Turn], Turn] | None = None

    # Its side calls, as patterns for lower-case text
    side_call_phrases: tuple[str, ...] = ()
    transcript_marks: tuple[str, ...] = ()  # in a conversation that it quotes to have it summarised
    declares_side_call: Callable[[Mapping[str, str]], bool] | None = None  # given a request's headers

    def own_text(self, text: str) -> str:
        """A user message without what the agent injected."""
        text = self._without_tags(text).strip()
        for unwrap in self.unwrappers:
            text = unwrap(text).strip()
        return text

    def prompts_in(self, messages: Iterable[Message]) -> list[str]:
        """The user messages as they are compared: the same wherever and whenever the agent runs."""
        texts = (self.without_volatile(self.own_text(message.text)) for message in messages if message.role == "user")
        return [prompt for text in texts if (prompt := " ".join(text.split()))]

    def without_volatile(self, text: str) -> str:
        text = "\n" + text
        for pattern in self._volatile:
            text = pattern.sub("", text)
        return text

    def without_quoted_output(self, text: str) -> str:
        for pattern in self.quoted_output:
            text = re.sub(pattern, "", text)
        return text

    def tells_of_compaction(self, message: Message) -> bool:
        """Whether it brings a summary into a history."""
        return re.search("|".join([*self.compaction_marks, r"\bcompacted\b", "<summary>"]), message.text) is not None

    def status_of(self, result: Message, tool: str) -> ToolStatus | None:
        """The status that a tool's result states."""
        for read in self.status_readers if result.text else ():
            if status := read(result, tool):
                return status
        return None

    def carries_output(self, message: Message) -> bool:
        """Whether a user message that follows a reply is the agent's report, and not a person's words."""
        return self.user_messages_are_output or self.is_output_by_its_start(message)

    def is_output_by_its_start(self, message: Message) -> bool:
        return any(re.match(start, message.text) for start in self.output_starts)

    def ends_in_failure(self, result: Message) -> bool:
        return any(re.search(ending, result.text[-ENDING_CHARACTERS:]) for ending in self.failure_endings)

    @cached_property
    def _volatile(self) -> list[re.Pattern[str]]:
        # Each pattern is led by a literal, so that a search can skip ahead.
        lines = [rf"\n(?:{'|'.join(self.volatile_lines)}).*"] if self.volatile_lines else []
        return [re.compile(pattern) for pattern in [*self.volatile_text, *lines]]

    @cached_property
    def _opening_tag(self) -> re.Pattern[str]:
        return re.compile(f"<({'|'.join(self.injected_tags) or '(?!)'})>")

    def _without_tags(self, text: str) -> str:
        """One regular expression would take quadratic time on tags that are never closed."""
        kept, position, unclosed = [], 0, set()
        for tag in self._opening_tag.finditer(text):
            if tag.start() < position or tag[1] in unclosed:
                continue
            end = text.find(f"</{tag[1]}>", tag.end())
            if end < 0:
                unclosed.add(tag[1])
            else:
                kept.append(text[position : tag.start()])
                position = end + len(tag[0]) + 1
        return "".join([*kept, text[position:]])
