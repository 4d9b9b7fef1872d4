"""Where a request carries an API key."""

import base64
import binascii
import hmac
from urllib.parse import parse_qsl

from starlette.types import Scope

from replay_service.dialects import DIALECTS

KEY_HEADERS = frozenset({b"authorization", *(dialect.vendor.key_header.encode() for dialect in DIALECTS)})
KEY_PARAMETERS = frozenset(filter(None, (dialect.vendor.key_parameter for dialect in DIALECTS)))


def carries(name: bytes, value: bytes, key: str) -> bool:
    """Whether this header presents `key`: as Bearer, in a vendor's own header, or as a browser's Basic password."""
    if name == b"authorization":
        scheme, _, value = value.partition(b" ")
        if scheme.lower() == b"basic":
            try:
                value = base64.b64decode(value).partition(b":")[2]
            except binascii.Error:
                return False
        elif scheme.lower() != b"bearer":
            return False
    return name in KEY_HEADERS and hmac.compare_digest(value.strip(), key.encode())


def presents(scope: Scope, key: str) -> bool:
    """In a header or in the query."""
    return any(carries(name, value, key) for name, value in scope["headers"] if name in KEY_HEADERS) or any(
        name in KEY_PARAMETERS and hmac.compare_digest(value.encode(), key.encode())
        for name, value in parse_qsl(scope["query_string"].decode("latin-1"))
    )
