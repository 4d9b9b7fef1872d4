"""Checks our API key, and keeps everyone's keys out of what we write."""

import base64
import binascii
import hmac
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import parse_qsl

REDACTED = "[redacted]"
_CREDENTIAL_NAME = re.compile(r"authorization|cookie|(?:^|[-_])(?:api)?(?:key|token|secret)$", re.IGNORECASE)


def carries(name: str, value: str, key: str) -> bool:
    """Whether this header presents `key`: as Bearer, as `x-api-key`, or as a browser's Basic password."""
    if name == "authorization":
        scheme, _, value = value.partition(" ")
        if scheme.lower() == "basic":
            try:
                value = base64.b64decode(value.encode("latin-1")).partition(b":")[2].decode("latin-1")
            except binascii.Error:
                return False
        elif scheme.lower() != "bearer":
            return False
    elif name != "x-api-key":
        return False
    return hmac.compare_digest(value.strip().encode("latin-1"), key.encode())


def is_authorised(headers: Mapping[str, str], key: str) -> bool:
    return any([carries(name, headers.get(name, ""), key) for name in ("authorization", "x-api-key")])  # noqa: C419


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
