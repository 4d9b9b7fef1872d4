"""The variables that point an agent at the service, and those of ours that it must not inherit."""

import os
from collections.abc import Collection
from urllib.parse import urlsplit

from replay_service.agents.common.providers import leads_to_a_model
from replay_service.dialects import DIALECTS
from replay_service.settings import OPTIONS, Settings

# The options that no file and no command line may hold. A --redact pattern may be the secret itself.
PRIVATE_OPTIONS = frozenset({"upstream", "redact", *(name for name in OPTIONS if OPTIONS[name].option.secret)})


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


def without_private_options() -> dict[str, str]:
    """Our own environment, less what is meant for the service alone."""
    private = {OPTIONS[name].variable for name in PRIVATE_OPTIONS}
    return {name: value for name, value in os.environ.items() if name not in private}


def withheld(settings: Settings) -> list[str]:
    """Our variables that lead to a real model, and that `pointing_at` does not replace."""
    replaced = pointing_at("", "")
    return sorted(
        name
        for name, value in without_private_options().items()
        if value and name not in replaced and (leads_to_a_model(name, value) or value == settings.upstream_api_key)
    )


def agent_environment(url: str, settings: Settings, passed: Collection[str]) -> dict[str, str]:
    """Ours, with the service as the only way to a model. The variables named in `passed` stay as they are."""
    hidden = withheld(settings)
    inherited = {name: value for name, value in without_private_options().items() if name not in hidden}
    named = {name: os.environ[name] for name in passed if name in os.environ}
    return inherited | pointing_at(url, settings.api_key or "") | named


def overrides(url: str, key: str) -> dict[str, str]:
    """Does the same when it is laid over our environment. That removes nothing, so what is withheld is left empty."""
    variables = dict.fromkeys([*withheld(Settings()), *(os.environ.keys() - without_private_options().keys())], "")
    # Anthropic's SDK would send an empty token as a malformed header.
    preferred = (name for dialect in DIALECTS for name in dialect.vendor.overriding_variables if name in os.environ)
    return variables | dict.fromkeys(preferred, key) | pointing_at(url, key)
