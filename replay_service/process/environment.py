"""The variables that point an agent at the service."""

import os
from urllib.parse import urlsplit

from replay_service.dialects import DIALECTS


def pointing_at(url: str, key: str) -> dict[str, str]:
    """Every API's base URL and key, and an exemption from any proxy."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt != "*":
        exempt = ",".join(filter(None, [exempt, urlsplit(url).hostname]))
    variables = dict.fromkeys(["no_proxy", "NO_PROXY"], exempt)
    for dialect in DIALECTS:
        variables |= dict.fromkeys(dialect.vendor.url_variables, url + dialect.vendor.base_path)
        variables |= dict.fromkeys(dialect.vendor.key_variables, key)
    return variables


def inherited() -> dict[str, str]:
    """Our own environment, less the variables that a client would prefer to those of `pointing_at`."""
    overriding = {name for dialect in DIALECTS for name in dialect.vendor.overriding_variables}
    return {name: value for name, value in os.environ.items() if name not in overriding}
