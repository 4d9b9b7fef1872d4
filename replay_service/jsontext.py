"""JSON that survives what agents really write: lone surrogates, NaN, huge integers and line separators."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

import msgspec
import orjson

T = TypeVar("T")

_decode = msgspec.json.Decoder().decode

# Legal inside a JSON string, but `splitlines` and httpx's `iter_lines` cut a line at each.
_LINE_SEPARATORS = [(char.encode(), json.dumps(char)[1:-1].encode()) for char in "\u2028\u2029\x85"]


def loads(data: bytes | str | msgspec.Raw) -> Any:
    """Parse JSON, keeping integers exact. Raises ValueError."""
    try:
        return _decode(data)
    except (ValueError, RecursionError):
        return _lenient_loads(bytes(data) if isinstance(data, msgspec.Raw) else data)


def loads_as(data: bytes, shape: type[T]) -> T:
    """Parse and validate JSON. Raises ValueError, which for a wrong shape is a `msgspec.ValidationError`."""
    try:
        value: T = _decoder(shape).decode(data)  # type: ignore[arg-type]
    except (ValueError, RecursionError):
        return convert(_lenient_loads(data), shape)
    return value


def convert(value: Any, shape: type[T]) -> T:
    """Validate parsed JSON. A count may be written 5.0 or "5", as after a trip through a data frame."""
    return msgspec.convert(value, shape, strict=False, str_keys=True)


def dumps(value: Any) -> bytes:
    """One line of compact UTF-8 JSON from plain values and `orjson.Fragment`s."""
    try:
        data = orjson.dumps(value)
    except orjson.JSONEncodeError:
        data = _lenient_dumps(value)
    return _on_one_line(data)


def dumps_each(texts: Sequence[str]) -> Iterator[bytes]:
    return map(orjson.dumps if "".join(texts).isascii() else dumps, texts)


def dumps_struct(value: Any) -> bytes:
    """As `dumps`, for values that hold msgspec structs."""
    try:
        return _on_one_line(msgspec.json.encode(value))
    except UnicodeEncodeError:
        return dumps(msgspec.to_builtins(value, str_keys=True))


def plain(value: Any) -> Any:
    """Structs as dicts, and sets as sorted lists."""
    return msgspec.to_builtins(value, order="deterministic")


def canonical(value: Any) -> bytes:
    """Equal values give equal bytes, in whatever order their keys are."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:
        return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def short_hash(value: Any) -> str:
    """The same in every process and release."""
    return hashlib.sha256(
        value if isinstance(value, bytes) else _stable(value).encode(errors="surrogatepass")
    ).hexdigest()[:16]


def abridged(value: Any) -> str:
    """JSON with sorted keys, and a hash in place of each long run of base64."""
    return _BASE64.sub(lambda run: f"sha256:{short_hash(run[0])}", _stable(value))


def _stable(value: Any) -> str:
    """For what goes into files: other libraries have changed how they write numbers."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False, separators=(",", ":"))


def arguments_text(arguments: Any) -> str:
    """A tool call's argument string: a raw one unchanged, a parsed one serialised without `\\u` escapes."""
    if isinstance(arguments, str):
        return arguments
    if arguments is None:
        return "{}"
    try:
        return orjson.dumps(arguments).decode()
    except orjson.JSONEncodeError:
        return json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))


def without_surrogates(text: str) -> str:
    """`text` at the same length, with U+FFFD for each surrogate."""
    return text if text.isascii() else text.translate(_SURROGATES)


_BASE64 = re.compile(r"(?<![\w+/=-])[\w+/=-]{200,}", re.ASCII)
_SURROGATES = dict.fromkeys(range(0xD800, 0xE000), 0xFFFD)


@cache
def _decoder(shape: type[Any]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(shape, strict=False)


def _on_one_line(data: bytes) -> bytes:
    if not data.isascii():
        for raw, escaped in _LINE_SEPARATORS:
            data = data.replace(raw, escaped)
    return data


def _lenient_loads(data: bytes | str) -> Any:
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _lenient_dumps(value: Any) -> bytes:
    if isinstance(value, dict):
        return b"{%b}" % b",".join(_lenient_dumps(str(k)) + b":" + _lenient_dumps(v) for k, v in value.items())
    if isinstance(value, list | tuple):
        return b"[%b]" % b",".join(map(_lenient_dumps, value))
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return json.dumps(value).encode()
