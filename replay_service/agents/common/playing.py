"""How an agent's tool calls become actions, and what it wraps their output in."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from replay_service import jsontext
from replay_service.actions import LONGEST_SECONDS, Action, Delegate, Edit, Read, Run, Search, Splice, Write
from replay_service.trajectory import ToolCall

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)(?:</function>|\Z)", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>(.*?)</parameter>", re.DOTALL)


class Use(NamedTuple):
    """A tool call. A method raises LookupError, TypeError or ValueError for arguments that are not as expected."""

    name: str
    arguments: Mapping[str, Any]
    result: str = ""  # the recorded one

    @classmethod
    def of(cls, call: ToolCall) -> "Use":
        with suppress(ValueError):
            if not call.freeform and isinstance(arguments := jsontext.loads(call.arguments or "{}"), dict):
                return cls(call.name, arguments)
        return cls(call.name, {"input": call.arguments})

    def get(self, *names: str) -> Any:
        return next((self.arguments[name] for name in names if self.arguments.get(name) is not None), None)

    def text(self, *names: str, default: str | None = None) -> str:
        value = self.get(*names)
        if isinstance(value := default if value is None else value, str):
            return value
        raise TypeError(names[0])

    def flag(self, *names: str) -> bool:
        return self.get(*names) in (True, "true", "True")

    def seconds(self, name: str, default: float = LONGEST_SECONDS, unit: float = 1) -> float:
        seconds = float(self.get(name) or 0) * unit
        return min(seconds, LONGEST_SECONDS) if seconds > 0 else default

    def in_result(self, pattern: str) -> str | None:
        return found[1] if (found := re.search(pattern, self.result)) else None

    @property
    def path(self) -> str:
        return self.text("path", "file_path", "absolute_path", "filePath")

    @property
    def directory(self) -> str:
        return self.text("workdir", "cwd", "dir_path", "directory", default="")

    @property
    def command(self) -> str:
        words = self.get("command", "cmd")
        return shlex.join(words) if isinstance(words, list) else self.text("command", "cmd")


# No actions: the call has no effect on the sandbox. None: it cannot be played.
Tool = Callable[[Use], Sequence[Action] | None]


@dataclass(frozen=True, kw_only=True)
class Playing:
    tools: Mapping[str, Tool] = field(default_factory=dict)
    uses_in: Callable[[str], Sequence[Use]] = lambda text: ()  # a reply that has no tool calls
    start_up: Sequence[Action] = ()  # before the first turn
    own_files: tuple[str, ...] = ()  # patterns for the paths at which the agent itself keeps output
    # Patterns for a recorded result:
    refusals: tuple[str, ...] = ()  # how it starts if the call was never carried out
    failures: tuple[str, ...] = ()  # how it starts if a file tool failed, where no status says so
    wrapping: tuple[str, ...] = ()  # all that is not the output
    cuts: tuple[str, ...] = ()  # what stands for output that was left out
    decode: Callable[[str], str] = str  # comes before the last two

    def actions_of(self, use: Use) -> Sequence[Action] | None:
        if any(re.match(refusal, use.result) for refusal in self.refusals):
            return ()
        tool = self.tools.get(use.name) or USUAL_TOOLS.get(use.name)
        try:
            actions = tool(use) if tool else None
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
            return None
        return actions and [action for action in actions if not self._looks_at_own_file(action)]

    def _looks_at_own_file(self, action: Action) -> bool:
        return isinstance(action, Read | Search) and any(re.search(path, action.path) for path in self.own_files)

    def pieces_in(self, result: str) -> list[str]:
        """The output that a result shows. There is a cut between each two pieces."""
        text = self.decode(result).replace("\r\n", "\n")
        for pattern in self.wrapping:
            text = re.sub(pattern, "", text)
        return re.split("|".join(self.cuts) or "(?!)", text)


def functions_in(text: str) -> list[Use]:
    """Calls that a model without tools writes as `<function=NAME><parameter=NAME>…`."""
    return [
        Use(name, {key: value.removeprefix("\n").removesuffix("\n") for key, value in _PARAMETER.findall(body)})
        for name, body in _FUNCTION.findall(text)[:1]
    ]


def reading_start_files(options: str) -> list[Action]:
    """Later commands get the variables and functions of a bash that is started so, and has read `~/.bashrc`."""
    script = "[[ $- = *i* ]] || . ~/.bashrc; { export -p; shopt -p extglob; typeset -f; } >&3"
    return [Run(f"""eval "$(bash {options} '{script}' 3>&1 >/dev/null 2>&1)\"""", keeps="all", timeout=60)]


def without_effect(*names: str) -> dict[str, Tool]:
    return dict.fromkeys(names, lambda use: ())


def shell(use: Use) -> list[Action]:
    return [Run(use.command, use.directory, timeout=use.seconds("timeout"))]


def read(use: Use, first_line: int = 1) -> list[Action]:
    """`first_line` is the offset that means it."""
    first, limit = max(1, int(use.get("offset") or first_line) + 1 - first_line), use.get("limit")
    return [Read(use.path, first, int(limit) if limit else None)]


def write(use: Use) -> list[Action]:
    return [Write(use.path, use.text("content"))]


def changes_in(use: Use) -> list[tuple[str, str, int | None]]:
    edits = use.get("edits") or [use.arguments]
    return [
        (
            edit.text("old_string", "oldText", "oldString"),
            edit.text("new_string", "newText", "newString"),
            None
            if edit.flag("replace_all", "replaceAll", "allow_multiple")
            else int(edit.get("expected_replacements") or 1),
        )
        for edit in (Use("", each) for each in (jsontext.loads(edits) if isinstance(edits, str) else edits))
    ]


def edit(use: Use) -> list[Action]:
    return [Edit(use.path, changes_in(use), "typography")]


def list_files(use: Use) -> list[Action]:
    return [Search(use.text("path", "dir_path", "dir", default="") or ".")]


def grep(use: Use) -> list[Action]:
    return [Search(use.text("path", "dir_path", "dir", default="") or ".", use.text("pattern", "search_term"))]


def delegate(use: Use) -> list[Action]:
    return [Delegate(use.text("prompt", "message", "objective"))]


def editor(use: Use) -> list[Action] | None:
    """The tool with the commands `view`, `create`, `str_replace` and `insert`, which many agents share."""
    match use.text("command"):
        case "view" if "files and directories up to" in use.result[:100]:
            return [Search(use.path)]
        case "view":
            lines = use.get("view_range") or (1, -1)
            first, last = map(int, jsontext.loads(lines) if isinstance(lines, str) else lines)
            return [Read(use.path, first, None if last < 0 else last - first + 1)]
        case "create":
            return [Write(use.path, use.text("file_text"), overwrites=False, makes_folders=False)]
        case "str_replace":
            return [Edit(use.path, [(use.text("old_str"), use.text("new_str", default=""), 1)])]
        case "insert":
            line = int(use.get("insert_line"))
            return [Splice(use.path, line, line, use.text("new_str", "insert_text") + "\n")]
    return None


EDITOR_REFUSALS = (
    r"(?s).{0,80}Invalid `path` parameter.{0,500}should be an absolute path",
    r"(?s).{0,80}(?:Parameter `\w+` is required|Invalid `view_range`)",
)
EDITOR_FAILURES = (
    r"(?:OBSERVATION:\s*|EXECUTION RESULT of \[\w+\]:\s*|\[An error occurred during execution\.\]\s*)?"
    r"(?:ERROR:|No replacement was performed|Invalid `\w+`|Ran into |The path .* does not exist|File already exists)",
)
EDITOR_WRAPPING = (r"\AHere's the result of running `cat -n` on .*\n",)
EDITOR_CUTS = (r"<response clipped>(?:<NOTE>.*?</NOTE>)?",)

# By their usual names, as in data sets. An agent's own table comes first.
USUAL_TOOLS: dict[str, Tool] = {
    **dict.fromkeys(("bash", "shell", "sh", "exec", "run_command", "execute_command", "run_terminal_cmd"), shell),
    **dict.fromkeys(("str_replace_editor", "str_replace_based_edit_tool", "file_editor"), editor),
    **dict.fromkeys(("read", "read_file"), read),
    **dict.fromkeys(("write", "write_file"), write),
    **dict.fromkeys(("ls", "find", "glob", "list_directory"), list_files),
    "edit": edit,
    "grep": grep,
    **without_effect("think", "finish", "submit", "web_search", "web_fetch", "webfetch", "todowrite", "todo_write"),
}
