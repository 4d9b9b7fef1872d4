"""Puts users' text on a terminal as text, and without secrets."""

import io
import sys
from typing import TYPE_CHECKING, Any, TextIO

from replay_service.secrets import Secrets

if TYPE_CHECKING:
    from rich.console import Console

_PIPE_WIDTH = 10_000  # in a pipe nothing is cut or folded
_secrets = Secrets()


def hide(secrets: Secrets) -> None:
    """From all that this command prints from now on."""
    global _secrets
    _secrets = secrets


def without_keys(stream: TextIO) -> TextIO:
    """Stands in for stdout or stderr, so that JSON, tracebacks and libraries' messages hold no key either."""

    class Filter(io.BufferedWriter):
        def write(self, data: Any) -> int:
            text = _secrets.only_keys.removed(bytes(data).decode(errors="surrogateescape"))
            super().write(text.encode(errors="surrogateescape"))
            self.flush()
            return len(data)

    raw = io.FileIO(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(Filter(raw), stream.encoding, stream.errors, write_through=True)


def printable(text: str, keep_lines: bool = False) -> str:
    """`text` with control characters escaped, so that it cannot steer the terminal."""
    kept = "\n\t" if keep_lines else ""
    return "".join(char if char.isprintable() or char in kept else ascii(char)[1:-1] for char in _secrets.removed(text))


def console(stderr: bool = False) -> "Console":
    """A console that reads no markup in what it prints."""
    from rich.console import Console

    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, width=None if is_terminal else _PIPE_WIDTH
    )


def counted(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count} {singular if count == 1 else plural or singular + 's'}"
