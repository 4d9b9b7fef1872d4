"""The templates and the style of the status page, the viewer and the report."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from replay_service.secrets import Secrets
from replay_service.settings import Settings

if TYPE_CHECKING:
    from jinja2 import Environment

# A terminal's escapes would be invisible in a page, and can be the whole difference between two outputs.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_SURROGATES = re.compile(r"[\ud800-\udfff]")


def render(template: str, secrets: Secrets | None = None, /, **values: Any) -> str:
    """One self-contained page, in which every value is text, and holds no key."""
    page = _environment((secrets or Secrets.of(Settings())).only_keys).get_template(template).render(values)
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", _SURROGATES.sub("\ufffd", page))


@lru_cache(maxsize=8)
def _environment(secrets: Secrets) -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined  # not before it is needed: `serve` starts faster
    from jinja2.filters import do_truncate

    def without_keys(value: object) -> object:
        return value if hasattr(value, "__html__") else secrets.removed(str(value))  # a macro's output has been here

    environment = Environment(
        loader=PackageLoader("replay_service.viewer", "templates"),
        autoescape=True,
        finalize=without_keys,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # Half a key would not be found.
    environment.filters["truncate"] = lambda text, *limit: do_truncate(environment, secrets.removed(text), *limit)
    return environment
