"""What tools do to a sandbox, whichever agent has them. The service sends these to the player as JSON.

A harness's own Python imports this file and `play/`, so they need nothing but httpx.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

PLAYER = "replay-service-player"  # the model that the player asks for
LONGEST_SECONDS = 1800.0  # of a command whose agent sets no limit
CUT = "\n[…]\n"  # where the middle of a long output is left out


@dataclass(frozen=True)
class Run:
    command: str
    directory: str = ""
    # For later commands: the directory if it succeeds, or always the directory, the variables and the functions.
    keeps: Literal["nothing", "directory", "all"] = "nothing"
    timeout: float = LONGEST_SECONDS
    timeout_code: int = 124  # the exit code that the agent then reports
    harmless_code: int = 0  # one that the agent takes for success
    reports: bool = True  # False: the agent runs it for itself


@dataclass(frozen=True)
class Start:
    """A command that goes on in the background, under the name that it had in the recording."""

    handle: str
    command: str
    directory: str = ""
    seconds: float = 0  # to wait for it


@dataclass(frozen=True)
class Feed:
    """Gives a background command some input, or none, and waits for at most `seconds` until it ends."""

    handle: str
    text: str = ""
    seconds: float = 0
    stops: bool = False
    reports: bool = True  # its exit code, if it has ended


@dataclass(frozen=True)
class Type:
    """Into the one terminal."""

    keys: str
    seconds: float


@dataclass(frozen=True)
class Read:
    path: str
    first: int = 1  # line
    count: int | None = None


@dataclass(frozen=True)
class Write:
    path: str
    text: str
    overwrites: bool = True
    makes_folders: bool = True


@dataclass(frozen=True)
class Edit:
    """Replaces each old text by its new one, or changes nothing."""

    path: str
    changes: Sequence[tuple[str, str, int | None]]  # with how often the old must occur. None: at least once
    # What may differ where the old text is not found as it is: quotes and the ends of lines, or also indentation.
    # An editor that tolerates nothing also turns CRLF into LF.
    tolerates: Literal["nothing", "typography", "indentation"] = "nothing"
    is_in_turn: bool = True  # False: no change sees the new text of another
    takes_newline: bool = False  # a text that is deleted takes the newline after it along


@dataclass(frozen=True)
class Splice:
    """Puts lines in the place of those from `start` up to `stop`, counted from 0."""

    path: str
    start: int
    stop: int
    text: str


@dataclass(frozen=True)
class Patch:
    """In the format that starts with `*** Begin Patch`."""

    text: str
    directory: str = ""


@dataclass(frozen=True)
class Search:
    """For a pattern in the files under `path`. Without one, for their names."""

    path: str
    pattern: str = ""


@dataclass(frozen=True)
class Delegate:
    prompt: str
    recordings: Sequence[str] = ()  # the ids of the sub-agents' runs that were given it


Action = Run | Start | Feed | Type | Read | Write | Edit | Splice | Patch | Search | Delegate
_KINDS = {kind.__name__: kind for kind in get_args(Action)}


@dataclass(frozen=True)
class Result:
    code: int | None  # 0 for success. None: it is still running, or has no status
    output: str = ""
    shows: Literal["output", "file", "screen", "status"] = "status"  # what can be compared with the recording


def encoded(action: Action) -> tuple[str, dict[str, Any]]:
    return type(action).__name__, asdict(action)


def decoded(kind: str, fields: dict[str, Any]) -> Action:
    action: Action = _KINDS[kind](**fields)
    return action
