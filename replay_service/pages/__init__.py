"""The templates and the style of the status page, the viewer and the report."""

import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jinja2 import Environment

# A terminal's escapes would be invisible in a page, and can be the whole difference between two outputs.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_SURROGATES = re.compile(r"[\ud800-\udfff]")
_VALUES_IN_A_PIECE = 5


def render(template: str, **values: Any) -> str:
    """One self-contained page, in which every value is text."""
    return "".join(pieces(template, **values))


def pieces(template: str, **values: Any) -> Iterator[str]:
    """The same page, a little at a time."""
    stream = _environment().get_template(template).stream(values)
    stream.enable_buffering(_VALUES_IN_A_PIECE)
    for piece in stream:
        yield _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", _SURROGATES.sub("\ufffd", piece))


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined  # not before it is needed: `serve` starts faster

    loader = PackageLoader(__name__, "templates")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
