"""What a secret is, and how it is removed. All that we write or show goes through here."""

import base64
import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from replay_service.errors import UserError
from replay_service.settings import OPTIONS, Settings

REDACTED = "[redacted]"

Span = tuple[int, int]

_BREAK = r"(?:\s|\\++[rnt]|\d{1,6}(?:[→|:]|\\+u2192|(?=\s|\\+t)))++"  # between lines, which may be numbered
# Each kind: text that all such keys hold, which is quick to look for, and their pattern.
_SHAPES = {
    "an Anthropic key": ("sk-ant-", r"sk-ant-[\w-]{20,}"),
    "an OpenAI-style key": (
        "sk-",
        r"sk-(?=[\w-]{0,200}\d)(?:(?:proj|svcacct|admin|or-v1|replay)-[\w-]{20,}|[A-Za-z0-9]{20,})",
    ),
    "a Google key": ("AIza", r"AIza[\w-]{35,}"),
    "a Google token": ("ya29.", r"ya29\.[\w.-]{40,}"),
    "a Groq key": ("gsk_", r"gsk_[A-Za-z0-9]{40,}"),
    "an xAI key": ("xai-", r"xai-[A-Za-z0-9]{40,}"),
    "an NVIDIA key": ("nvapi-", r"nvapi-[\w-]{40,}"),
    "an AWS access key": ("IA", r"A[KS]IA(?!\w{9}EXAMPLE)[A-Z0-9]{16}\b"),
    "a GitHub token": ("_", r"g(?:h[pousr]_[A-Za-z0-9]{36,}|ithub_pat_\w{40,})"),
    "a GitLab token": ("glpat-", r"glpat-[\w-]{20,}"),
    "a Hugging Face token": ("hf_", r"hf_[A-Za-z0-9]{34,}"),
    "a Slack token": ("xox", r"xox[abeprs]-\d[\w-]{20,}"),
    "a Stripe key": ("sk_live_", r"sk_live_[A-Za-z0-9]{20,}"),
    "an npm token": ("npm_", r"npm_[A-Za-z0-9]{36,}"),
    "a PyPI token": ("pypi-AgE", r"pypi-AgE[\w-]{40,}"),
    "a JSON web token": (".eyJ", r"eyJ[\w-]{10,400}+\.eyJ[\w-]{10,}+\.[\w-]{20,}"),
    "a private key": (
        "PRIVATE KEY",
        rf"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:{_BREAK}[A-Z][A-Za-z-]+: [\w,.-]+)*+"
        rf"(?:{_BREAK}[A-Za-z0-9+/=]{{16,}})++(?:(?:{_BREAK}[A-Za-z0-9+/=]+){{0,2}}{_BREAK}\+?-----END [A-Z ]+-----)?",
    ),
}
_SHAPE_PATTERNS = [(kind, sign, re.compile(shape, re.ASCII)) for kind, (sign, shape) in _SHAPES.items()]
_URL_PASSWORD = re.compile(
    r"""://(?P<user>(?:[^\s/:"<>\\\[]|\\++u|\[redacted\])*+):(?!\d+[,;')\]|?#])(?P<password>(?:[^\s/"<>\\]|\\++u)+)@"""
)
_TEMPLATE = re.compile(r"\$\w+|[$#]?[{(\[].*[})\]]|%(?:\(\w+\))?s|%\w+%|[*.xX]+")  # stands for a password
_WORD_START = re.compile(r"(?:\A|[^A-Za-z0-9]|\\[nrtbf]|\\u[0-9a-fA-F]{4}|%[0-9A-Fa-f]{2}|\[[\d;]*[mK])\Z")
_BASE64 = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?!(?:[^/_-]*+[/_-]){8})[\w+/-]{64}", re.ASCII)

_CREDENTIAL_FIELD = re.compile(
    r"authorization|cookie|(?:^|[-_])(?:api)?(?:key|token|secret|password|auth|sig|signature|code)$", re.IGNORECASE
)
_KEY_VARIABLE = re.compile(r"(?:(?:API|ACCESS|SECRET|PRIVATE|MASTER)_?KEY|TOKEN|SECRET|PASSW(?:OR)?D|_PASS)(?:_?\d+)?$")
_POSSIBLE_KEY_VARIABLE = re.compile(r"(?<!GPG_)(?<!PUBLIC_)KEY|TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|AUTH(?!OR_)|_PAT$")
_RANDOM = re.compile(r"(?=[A-Za-z]{0,40}\d)(?=\d{0,40}[A-Za-z])[A-Za-z0-9]{16}")
_PLACEHOLDER = re.compile(
    r"(?:(?:sk|ant|api|key|token|pass(?:word|wd)?|pwd?|dummy|fake|placeholder|example|changeme|none|not?|needed|required"
    r"|unused|empty|your|my|here|x++)(?:[-_ ]|\Z))++",
    re.IGNORECASE,
)

_MARK = re.compile(re.escape(REDACTED))
_ESCAPE = re.compile(r'\\(?:u([0-9a-fA-F]{4})|([\\/"]))')
_HIDING_ESCAPE = re.compile(r"\\(?:/|u00(?!3[cCeE])[2-7])")  # of a character that an ordinary key can have
_SHORTEST_KEY = 8
_SHORTEST_SHAPE = 20
_DEEPEST_ESCAPING = 3  # JSON in a tool's arguments, in a request

# Each call repeats its history, and the search is ten times slower than this. A piece ends with a string of the JSON.
_PIECE_END = re.compile(rb'"(?<!\\")\}')
_KEYLESS: set[int] = set()  # hashes of pieces
_MOST_KEYLESS = 100_000


@dataclass(frozen=True)
class Secrets:
    keys: frozenset[str] = field(default=frozenset(), repr=False)  # known to be real
    by_shape: bool = True  # also keys of well-known shapes, and passwords in URLs
    patterns: tuple[re.Pattern[str], ...] = field(default=(), repr=False)  # the user's

    @classmethod
    def of(cls, settings: Settings) -> "Secrets":
        """Those of our options and our environment. Raises UserError for a bad --redact."""
        keys = [*_keys_in_environment(os.environ)]
        for name, declared in OPTIONS.items():
            if isinstance(value := getattr(settings, name), str):
                if declared.option.metavar == "URL" or "://" in value:
                    keys += _keys_in_url(value)
                elif declared.option.secret:
                    keys.append(value)
        return cls(frozenset(), not settings.keep_keys, _compiled(settings.redact)).with_keys(keys)

    def with_keys(self, keys: Iterable[str]) -> "Secrets":
        added = {spelling for key in keys for spelling in _spellings(key)}
        return self if added <= self.keys else Secrets(self.keys | added, self.by_shape, self.patterns)

    def with_call(self, headers: Mapping[str, str], query: bytes) -> "Secrets":
        """Also the keys that came with a call. An agent that prints its environment sends them back as text."""
        fields = [*headers.items(), *parse_qsl(query.decode("latin-1"))] if query else headers.items()
        credentials = [(name, value) for name, value in fields if _is_credential(name)]
        return self.with_keys(key for field in credentials for key in _keys_in(*field)) if credentials else self

    def removed(self, text: str) -> str:
        """`text` with a mark in place of each secret."""
        if len(text) < _SHORTEST_KEY and not self.patterns and "@" not in text:
            return text
        while spans := self.spans(text):  # a key that was glued to another shows once that one is gone
            starts, stops = zip(*spans, strict=True)
            text = REDACTED.join(text[a:b] for a, b in zip((0, *stops), (*starts, len(text)), strict=True))
        return text

    def removed_from(self, value: Any) -> Any:
        """A copy of parsed JSON, with no secret in a string or in a field's name."""
        if isinstance(value, str):
            return self.removed(value)
        if isinstance(value, dict):
            return {self.removed_from(name): self.removed_from(item) for name, item in value.items()}
        return [self.removed_from(item) for item in value] if isinstance(value, list | tuple) else value

    def spans(self, text: str) -> list[Span]:
        """Where the secrets are, in order and apart."""
        found = self._key_spans(text, _DEEPEST_ESCAPING)
        for pattern in self.patterns:
            found += [match.span() for match in pattern.finditer(text) if match[0]]
        return outside_marks(text, found)

    def may_be_in(self, data: bytes) -> bool:
        """A quick test of JSON that is not parsed. The user's patterns can be tried only on its strings."""
        if self.patterns:
            return True
        if len(_KEYLESS) > _MOST_KEYLESS:
            _KEYLESS.clear()
        salt = hash(self)
        new = {digest: piece for piece in _PIECE_END.split(data) if (digest := hash(piece) ^ salt) not in _KEYLESS}
        if self.spans(b'"}'.join(new.values()).decode(errors="replace")):
            return True
        _KEYLESS.update(new)
        return False

    @cached_property
    def only_keys(self) -> "Secrets":
        """For ids, names and markup, which a user's pattern must not break."""
        return Secrets(self.keys, self.by_shape)

    def _key_spans(self, text: str, depth: int) -> list[Span]:
        found = [span for key in self.keys if key in text for span in _occurrences(key, text)]
        if self.by_shape:
            found += [span for _, span in shaped_keys(text)]
        if depth and "\\" in text and (_HIDING_ESCAPE.search(text) or _any_needs_escapes(self.keys)):
            plain = _ESCAPE.sub(lambda escape: escape[2] or chr(int(escape[1], 16)), text)
            if plain != text and (inner := self._key_spans(plain, depth - 1)):
                found += _before_unescaping(text, inner)
        return found


def shaped_keys(text: str) -> Iterator[tuple[str, Span]]:
    """The kind and place of each secret that can be told by its looks."""
    for kind, sign, pattern in _SHAPE_PATTERNS if len(text) >= _SHORTEST_SHAPE else ():
        if sign in text:
            for match in pattern.finditer(text):
                before = text[max(0, match.start() - 64) : match.start()]
                is_chance = not _WORD_START.search(before[-12:]) or _BASE64.fullmatch(before)
                if not is_chance and not match[0].lower().endswith("x" * 16):
                    yield kind, match.span()
    if "://" in text and "@" in text:
        for match in _URL_PASSWORD.finditer(text):
            password = match["password"]
            if password != match["user"] and not _TEMPLATE.fullmatch(password) and not _PLACEHOLDER.fullmatch(password):
                yield "a password in a URL", match.span("password")


def outside_marks(text: str, spans: list[Span]) -> list[Span]:
    """Spans that overlap become one. What has been removed already stays as it is."""
    if not spans:
        return spans
    marks = {match.span() for match in _MARK.finditer(text)}
    united: list[Span] = []
    for start, stop in sorted([*spans, *marks]):
        if united and start < united[-1][1]:
            united[-1] = united[-1][0], max(stop, united[-1][1])
        else:
            united.append((start, stop))
    return [span for span in united if span not in marks]


def _compiled(patterns: Sequence[str]) -> tuple[re.Pattern[str], ...]:
    """The error does not quote the pattern, which may be the secret itself."""
    found = []
    for number, pattern in enumerate(patterns, 1):
        try:
            found.append(re.compile(pattern, re.MULTILINE))
        except re.error as error:
            raise UserError(f"--redact number {number} is no regular expression, at position {error.pos}") from None
    return tuple(found)


def _keys_in_environment(environment: Mapping[str, str]) -> Iterator[str]:
    """A name such as CACHE_KEY or TOKEN_FILE proves nothing, so there the value must also look random."""
    for name, value in environment.items():
        value, is_named = value.strip(), _KEY_VARIABLE.search(name.upper())
        if "://" in value:
            yield from _keys_in_url(value)
        elif is_named or _POSSIBLE_KEY_VARIABLE.search(name.upper()):
            is_random = _RANDOM.search(value)
            is_path = value.startswith(("/", "./", "~/")) and (not is_random or os.path.lexists(value))
            if (is_named or is_random) and not is_path:
                yield from (value, *value.split(",")) if is_random else (value,)


def _keys_in_url(url: str) -> Iterator[str]:
    if found := _URL_PASSWORD.search(url if "://" in url else f"://{url}"):
        yield from (found["password"], unquote(found["password"]))
    yield from (value for name, value in parse_qsl(url.partition("?")[2]) if _is_credential(name))


@lru_cache(256)
def _is_credential(name: str) -> bool:
    return bool(_CREDENTIAL_FIELD.search(name)) and "idempotency" not in name.lower()


def _keys_in(name: str, value: str) -> Iterator[str]:
    """In a header or a parameter that carries credentials."""
    scheme, _, key = value.strip().rpartition(" ")
    yield key
    if name.lower() == "cookie":
        yield from re.findall(r"=([^;]{16,})", value)
    elif scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(key).decode().partition(":")
            yield password or user


def _spellings(key: str) -> tuple[str, ...]:
    """As it is, and as a URL has it. None for `dummy` or `not-needed`: removing the word would damage a recording."""
    is_word = len(key) < 16 and not key.startswith("sk-") and not re.search(r"\d\D|\D\d", key)
    if len(key) < _SHORTEST_KEY or is_word or _PLACEHOLDER.fullmatch(key):
        return ()
    return key, quote(key, safe="", errors="replace"), quote(key, errors="replace")


def _any_needs_escapes(keys: frozenset[str]) -> bool:
    return any(re.search(r'[^ -~]|["\\<>]', key) for key in keys)


def _occurrences(key: str, text: str) -> Iterator[Span]:
    stop = 0
    while (start := text.find(key, stop)) >= 0:
        yield start, (stop := start + len(key))


def _before_unescaping(text: str, spans: Iterable[Span]) -> Iterator[Span]:
    """Where in `text` the spans of its unescaped form are."""
    positions, saved = [], [0]
    for escape in _ESCAPE.finditer(text):
        positions.append(escape.start() - saved[-1])
        saved.append(saved[-1] + len(escape[0]) - 1)
    for start, stop in spans:
        yield start + saved[bisect_left(positions, start)], stop + saved[bisect_left(positions, stop)]
