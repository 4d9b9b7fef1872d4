"""Keeps everyone's keys out of what we write."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import parse_qsl

REDACTED = "[redacted]"
_CREDENTIAL_NAME = re.compile(r"authorization|cookie|(?:^|[-_])(?:api)?(?:key|token|secret)$", re.IGNORECASE)


def secrets_of(headers: Mapping[str, str], query: bytes, configured: Iterable[str | None]) -> list[str]:
    """The keys that came with a request, and ours. An agent that prints its environment sends them back as text."""
    fields = [*headers.items(), *parse_qsl(query.decode("latin-1"))]
    presented = [value.rpartition(" ")[2] for name, value in fields if _CREDENTIAL_NAME.search(name)]
    return [key for key in {*presented, *configured} if key and not _is_placeholder(key)]


def _is_placeholder(key: str) -> bool:
    """Keys such as `dummy` or `not-needed` protect nothing, and removing the word would damage a recording."""
    return len(key) < 8 or (len(key) < 16 and not key.startswith("sk-") and not re.search(r"\d.*\D|\D.*\d", key))


def scrubbed(value: Any, secrets: list[str]) -> Any:
    """Plain values, with each secret in their text replaced."""
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, REDACTED)
        return value
    if isinstance(value, dict):
        return {name: scrubbed(item, secrets) for name, item in value.items()}
    return [scrubbed(item, secrets) for item in value] if isinstance(value, list | tuple) else value
