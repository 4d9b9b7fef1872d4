"""What counts as a secret, and what does not."""

import base64
import json
import random
from urllib.parse import quote

import pytest

from replay_service.secrets import REDACTED, Secrets
from replay_service.settings import Settings

GITHUB = "ghp_" + "A1b2" * 9
OWN = "corp/7Hq2+Zx9Lm4Tt8Rw=="
PEM = "-----BEGIN RSA PRIVATE KEY-----\n" + "MIIEow/BAAKCAQEA" * 4 + "\nab==\n-----END RSA PRIVATE KEY-----"
SHAPED = [
    GITHUB,
    PEM,
    "sk-ant-api03-" + "aB3_" * 10,
    "sk-proj-" + "aB3-" * 10,
    "AIza" + "aB3_c" * 7,
    "AKIA" + "AB34" * 4,
    "hf_" + "aB" * 17,
    "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0In0." + "aB3_" * 8,
]


def escaped(text):
    return "".join(f"\\u{ord(character):04X}" if character != "\n" else "\\n" for character in text)


@pytest.mark.parametrize("key", [*SHAPED, OWN, 'pä"ss\\w<rd-12345'])
def test_a_key_goes_however_json_spells_it(key):
    secrets = Secrets().with_call({} if key in SHAPED else {"x-api-key": key}, b"")
    spellings = [json.dumps(key)[1:-1], json.dumps(key)[1:-1].replace("/", "\\/"), escaped(key)]
    assert secrets.removed(f"是{key} b") == f"是{REDACTED} b"
    for spelling in spellings:
        text, expected = f'"a\\n{spelling}\\" b"', f'a\n{REDACTED}" b'
        assert json.loads(secrets.removed(text)) == expected
        assert json.loads(json.loads(secrets.removed(json.dumps(text)))) == expected


@pytest.mark.parametrize(
    ("headers", "query"),
    [
        ({"authorization": f"Bearer {OWN}"}, ""),
        ({"authorization": "Basic " + base64.b64encode(f"me:{OWN}".encode()).decode()}, ""),
        ({"cookie": f"session={OWN}; theme=dark"}, ""),
        ({}, f"alt=sse&key={quote(OWN)}"),
    ],
)
def test_a_call_s_own_key_goes(headers, query):
    secrets = Secrets().with_call(headers, query.encode())
    assert secrets.removed(f"{OWN} dark ?k={quote(OWN, safe='')}") == f"{REDACTED} dark ?k={REDACTED}"


def test_keep_keys_keeps_only_what_is_not_known_to_be_real(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", OWN)
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "Qm7Zp2Lx9Vt4Hs8Kd3")
    monkeypatch.setenv("DATABASE_URL", "postgres://app:s3cr3t%21pw@db/app")
    options = {"upstream": "http://h/v1?api-key=in-query-123", "api_key": "ours-12345", "redact": r"ACME-\d+"}
    real = f"{OWN} Qm7Zp2Lx9Vt4Hs8Kd3 s3cr3t!pw in-query-123 ours-12345 ACME-7"
    fake = f"{GITHUB} redis://:hunter2@h"
    kept, default = (Secrets.of(Settings.of(**options, keep_keys=keep)) for keep in (True, False))
    assert kept.removed(real) == default.removed(real) == " ".join([REDACTED] * 6)
    assert (kept.removed(fake), default.removed(fake)) == (fake, f"{REDACTED} redis://:{REDACTED}@h")
    assert OWN not in repr(kept)


def test_harmless_text_stays(monkeypatch):
    variables = {
        "OPENAI_API_KEY": "sk-no-key-required",
        "ANTHROPIC_API_KEY": "dummy",
        "USE_TOKEN": "true",
        "MAX_TOKENS": "12800000",
        "MODEL_KEY": "gpt-4o-2024-08-06",
        "SSH_PRIVATE_KEY": "/home/me/.ssh/id_ed25519",
        "TOKENIZER": "org/Model7BInstruct2507",
        "TOKEN_URL": "https://login.example/oauth2/token",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    signature = base64.urlsafe_b64encode(random.Random(1).randbytes(90)).decode()
    texts = [
        *variables.values(),
        f"{signature}-sk-{'aB3' * 9}-{signature}",
        "task-ant-colony-optimization-algorithm ghp_" + "x" * 36,
        "postgres://postgres:postgres@db a://u:${PASSWORD}@h a://u:password@h http://h:80/@me ['http://h:80','a@b']",
        'if line == "-----BEGIN PRIVATE KEY-----":',
    ]
    secrets = Secrets.of(Settings()).with_call({"authorization": "Bearer not-needed"}, b"")
    assert [secrets.removed(text) for text in texts] == texts


def test_removing_twice_changes_nothing_more():
    secrets = Secrets.of(Settings.of(redact=["act", r"pin=\S+"])).with_keys([OWN, "glued-12345"])
    bits, rng = [*SHAPED, OWN, "glued-12345", REDACTED, "a://u:", "@", "\\", " ", "pin=", "act"], random.Random(0)
    for _ in range(500):
        once = secrets.removed("".join(rng.choices(bits, k=6)))
        assert secrets.removed(once) == once
        assert OWN not in once


@pytest.mark.parametrize("bit", ["sk-", "eyJ", "://a:", "\\", "\\u005c", " 1", "a:", "-----BEGIN PRIVATE KEY-----\n"])
def test_a_long_run_of_beginnings_is_searched_once(bit):
    """A search that started over at each would not end."""
    text = "@ .eyJ \\/ ://-----BEGIN PRIVATE KEY-----" + bit * (200_000 // len(bit))
    assert Secrets().removed(f"{text} . {GITHUB}") == f"{text} . {REDACTED}"


def test_text_that_held_no_key_of_one_call_is_searched_again_for_another():
    body = json.dumps([{"content": "hello"}, {"content": f"env: {OWN}"}]).encode()
    first, second = (Secrets().with_call({"x-api-key": key}, b"") for key in ("another-12345", OWN))
    assert [secrets.may_be_in(body) for secrets in (first, second, first, second)] == [False, True, False, True]
