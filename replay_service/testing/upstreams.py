"""Where each API's calls go while a test records, and with which keys."""

import os
from collections.abc import Iterable, Mapping
from itertools import chain
from urllib.parse import urlsplit

from replay_service.dialects import DIALECTS
from replay_service.errors import UserError
from replay_service.process.environment import pointing_at, withheld
from replay_service.settings import Settings
from replay_service.testing.guard import Place, place_of
from replay_service.testing.listener import OPEN_URLS

PLACEHOLDER = "replay"

_CREDENTIALS = [(*dialect.vendor.key_variables, *dialect.vendor.overriding_variables) for dialect in DIALECTS]
_OPENAI = "https://api.openai.com/v1"
_SDK_DEFAULTS = {
    "chat": _OPENAI,
    "responses": _OPENAI,
    "messages": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
}
_OPENAI_APIS = ("chat", "responses")
_APIS_NAMED = {"openai": _OPENAI_APIS, "anthropic": ("messages",), **{api: (api,) for api in _SDK_DEFAULTS}}

_displaced: dict[tuple[str, str], str] = {}  # by a variable and a value that we gave it: the value that it had


def remember_displaced(variables: Mapping[str, str]) -> None:
    """A second service must not take the first one's address or placeholder for the user's own."""
    _displaced.update({(name, value): users_value(name) for name, value in variables.items() if value})


def users_value(name: str) -> str:
    value = os.environ.get(name, "")
    return _displaced.get((name, value), value)


def users_keys() -> dict[str, str]:
    """By variable. An application may send another provider's key over one of our APIs."""
    others = [name for name in withheld(Settings()) if name.endswith("_API_KEY")]
    return {name: key for name in chain(*_CREDENTIALS, others) if (key := users_value(name))}


def with_own_keys(url: str) -> dict[str, str]:
    """The variables that point an agent at `url`, with a placeholder only for the vendors whose key it lacks."""
    variables = pointing_at(url, PLACEHOLDER)
    for names in _CREDENTIALS:
        if real := {name: key for name in names if (key := users_value(name))}:
            variables = {name: value for name, value in variables.items() if name not in names} | real
    return variables


def named_upstreams(upstream: object) -> dict[str, str]:
    """By API, as far as `upstream=` says."""
    if isinstance(upstream, Mapping):
        if unknown := upstream.keys() - _APIS_NAMED.keys():
            raise UserError(f"upstream= knows {', '.join(_APIS_NAMED)}, and not {min(map(repr, unknown))}")
        own = {api: str(upstream[name]) for name, apis in _APIS_NAMED.items() if name in upstream for api in apis}
        # One of OpenAI's two APIs stands for both, since they have one key.
        return {api: own[other] for api in _OPENAI_APIS for other in _OPENAI_APIS if other in own} | own
    if upstream is None:
        return {}
    url = str(upstream)
    vendors_own = [api for api, default in _SDK_DEFAULTS.items() if place_of(default)[0] == place_of(url)[0]]
    if vendors_own and urlsplit(url).path.rstrip("/").endswith("/openai"):
        return dict.fromkeys(_OPENAI_APIS, url)
    if vendors_own == ["messages"] and urlsplit(url).path.strip("/"):  # which vendor's key would go there?
        raise UserError('with /v1, say which API is meant: upstream={"anthropic": URL} or {"openai": URL}')
    return dict.fromkeys(vendors_own or _SDK_DEFAULTS, url)


def default_upstreams() -> dict[str, str]:
    """By API, the address that its SDK would have used."""
    return {
        dialect.name: next(filter(None, map(users_value, dialect.vendor.url_variables)), _SDK_DEFAULTS[dialect.name])
        for dialect in DIALECTS
    }


def guarded_places(upstreams: Iterable[str] = ()) -> set[Place]:
    """With the vendors' own, where a client with its own address would go. The environment may lead to one of ours."""
    places = {place_of(url) for urls in (default_upstreams(), _SDK_DEFAULTS) for url in urls.values()}
    return places.difference(map(place_of, OPEN_URLS)).union(map(place_of, upstreams))
