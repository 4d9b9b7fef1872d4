"""Keeps everyone's keys out of what we write."""

import re
from collections.abc import Iterable, Mapping
from urllib.parse import parse_qsl, urlsplit

from replay_service import jsontext
from replay_service.settings import Settings

_CREDENTIAL_NAME = re.compile(
    r"authorization|cookie|(?:^|[-_])(?:api)?(?:key|token|secret|password|auth|sig|signature|code)$", re.IGNORECASE
)


def secrets_of(headers: Mapping[str, str], query: bytes, configured: Iterable[str | None]) -> list[str]:
    """The keys that came with a request, and ours. An agent that prints its environment sends them back as text."""
    fields = [*headers.items(), *parse_qsl(query.decode("latin-1"))]
    presented = [value.rpartition(" ")[2] for name, value in fields if _CREDENTIAL_NAME.search(name)]
    return [key for key in {*presented, *configured} if key and not _is_placeholder(key)]


def _is_placeholder(key: str) -> bool:
    """Keys such as `dummy` or `not-needed` protect nothing, and removing the word would damage a recording."""
    return len(key) < 8 or (len(key) < 16 and not key.startswith("sk-") and not re.search(r"\d.*\D|\D.*\d", key))


def holds_any(data: bytes, secrets: Iterable[str]) -> bool:
    """`data` is JSON."""
    return any(jsontext.dumps(secret)[1:-1] in data for secret in secrets)


def configured_secrets(settings: Settings) -> list[str | None]:
    """Our keys, those in the upstream's query, and the proxy's password."""
    in_query = secrets_of({}, urlsplit(settings.upstream or "").query.encode(), ())
    return [settings.api_key, settings.upstream_api_key, urlsplit(settings.upstream_proxy or "").password, *in_query]
