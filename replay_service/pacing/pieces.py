"""Cuts text into the pieces that go out one event each. The pieces always join to the text."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

from replay_service.dialects.base import Piece, Split
from replay_service.errors import UserError
from replay_service.jsontext import without_surrogates
from replay_service.pacing.words import remembering_words

CHARACTERS_PER_TOKEN = 4
_TOKEN = re.compile(r" ?[A-Za-z]{1,8}| ?[0-9]{1,3}| ?[!-/:-@\[-`{-~]{1,2}|\s{1,16}(?!\S)| ?.", re.DOTALL)


def split_builtin(text: str) -> list[Piece]:
    """Roughly a BPE tokenizer's cuts: short words, up to three digits, any other character alone."""
    return list(zip(_TOKEN.findall(text), repeat(1)))


def split_roughly(text: str) -> list[Piece]:
    """One piece, with an estimate of its tokens."""
    return [(text, -(-len(text) // CHARACTERS_PER_TOKEN))]


def split_at(text: str, offsets: Sequence[tuple[int, int]]) -> list[Piece]:
    """Cut `text` where its tokens end. Tokens that share a character share a piece."""
    pieces = [text[start:end] for start, end in offsets]
    if all(pieces) and "".join(pieces) == text:  # the usual case: each token has characters of its own
        return list(zip(pieces, repeat(1)))
    ends: list[int] = []
    counts: list[int] = []
    for start, end in offsets:
        if ends and (start < ends[-1] or end <= ends[-1] or not ends[-1]):
            ends[-1] = max(end, ends[-1])
            counts[-1] += 1
        else:
            ends.append(end)
            counts.append(1)
    if not ends:
        return [(text, 1)] if text else []
    ends[-1] = len(text)  # a tokenizer may skip trailing white space
    return [(text[start:end], count) for start, end, count in zip([0, *ends], ends, counts, strict=False)]


@lru_cache(1)
def pretrained(name: str, trust_remote_code: bool) -> Any:
    # Its own threads would compete with the event loop, and do not survive a fork.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoTokenizer  # takes seconds

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # the hub, the file system and the model's own code each raise their own
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot load the tokenizer {name!r}: {cause}\n"
            "A misspelt, private or blocked name can show as a connection error. One that ships its own code needs "
            "--trust-remote-code. Without --tokenizer the built-in splitter serves, offline."
        ) from None


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Split:
    loaded = pretrained(name, trust_remote_code)
    backend = getattr(loaded, "backend_tokenizer", None)
    if backend is None:
        raise UserError(f"the tokenizer {name!r} gives no offsets: choose one that has a tokenizer.json")
    backend.no_truncation()
    backend.no_padding()

    def split(text: str) -> list[Piece]:
        if not text:
            return []
        # The batch call is the one that releases the interpreter lock.
        (encoding,) = backend.encode_batch([without_surrogates(text)], add_special_tokens=False)
        return split_at(text, encoding.offsets)

    return remembering_words(split, loaded.get_added_vocab())
