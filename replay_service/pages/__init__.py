"""The templates and the style of the status page and the report."""

from functools import cache
from typing import TYPE_CHECKING, Any

from replay_service.jsontext import without_surrogates

if TYPE_CHECKING:
    from jinja2 import Environment

# A terminal's escapes would be invisible in a page, and can be the whole difference between two outputs.
_CONTROLS = {code: f"\\x{code:02x}" for code in range(32) if chr(code) not in "\n\r\t"}


def render(template: str, **values: Any) -> str:
    """One self-contained page, in which every value is text."""
    return without_surrogates(_environment().get_template(template).render(values).translate(_CONTROLS))


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined  # not before it is needed: `serve` starts faster

    loader = PackageLoader(__name__, "templates")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
