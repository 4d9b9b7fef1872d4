"""Spares a tokenizer the words that it has cut before. It is the largest cost of a reply that is not in the cache."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import cast

from replay_service.dialects.base import Piece, Split

# A word runs up to a letter that is followed by white space, or by ASCII punctuation other than an apostrophe.
# The usual byte-level tokenizers let no token cross that place.
_END = r"(?=[\t\n -&(-/:-@\[-`{-~])"
# The first branch is the usual case of the second, and quicker.
_WORD = re.compile(rf"[^A-Za-z]*+[A-Za-z]++{_END}|(?:[^A-Za-z]*+[A-Za-z]++)+?{_END}|.+", re.DOTALL)
_FIRST = "a "  # no word starts like this, since a word ends before that space
_MOST_WORDS = 30_000
_LONGEST_WORD = 40
_PROBE = (
    "By the way, it's one of the tests that fail: see test_x.py:12 and run `ls -la` in the end.\n\n"
    "    if not self.is_open(x):\n\treturn a  # so on\x00 and\u200b so forth:"
    " naïve 日本語 text 🙂 for 1234567 of them \n"
)


def remembering_words(split: Split, special_tokens: Iterable[str]) -> Split:
    """`split` itself, unless it cuts each word of a sample alike whatever its neighbours."""
    by_words = _ByWords(split)
    *words, ending = _WORD.findall(_PROBE)
    if any(by_words.cut(text) != split(text) for text in (_PROBE, "".join([words[0], *words[:0:-1], ending]))):
        return split
    # A token such as `<|im_end|>` is several words, so a text that may hold one is cut whole.
    openings = {found[0] for token in special_tokens if len(found := _WORD.findall(token)) > 1}
    may_hold_one = re.compile("|".join(map(re.escape, openings)) or r"\A(?!)").search
    return lambda text: (not may_hold_one(text) and by_words.cut(text)) or split(text)


class _ByWords:
    """Threads may share it."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._known: dict[str, list[Piece]] = {}

    def cut(self, text: str) -> list[Piece] | None:
        """None if a token lies across two words. A first word is known apart: some tokenizers add a space to it."""
        if len(self._known) > _MOST_WORDS:
            self._known = {}
        known, words = self._known, _WORD.findall(text) or [""]
        first, words[0] = words[0], _FIRST + words[0]
        cuts = list(map(known.get, words))
        if None in cuts:
            new = list(dict.fromkeys(word for word, cut in zip(words[1:], cuts[1:], strict=True) if cut is None))
            pieces, found = list(self._split("".join([first, *new]))), {}
            for word in reversed(new):
                start, left = len(pieces), len(word)
                while left > 0:
                    start -= 1
                    left -= len(pieces[start][0])
                if left:
                    return None
                found[word] = pieces[start:]
                del pieces[start:]
            found[words[0]] = pieces
            known.update((word, cut) for word, cut in found.items() if len(word) <= _LONGEST_WORD)
            cuts = [found[word] if cut is None else cut for word, cut in zip(words, cuts, strict=True)]
        return list(chain.from_iterable(cast("list[list[Piece]]", cuts)))
