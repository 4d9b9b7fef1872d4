"""Seeded text that needs no JSON escapes."""

import random

# Each is one gpt2 token, with or without a leading space.
_WORDS = (
    "read open close write print build clean start stop count index table field order group level point state "
    "event model block frame stack queue cache token batch match parse split join sort find keep drop send wait"
)
VOCABULARY = _WORDS.split()


def words(draws: random.Random, count: int) -> str:
    return " ".join(draws.choices(VOCABULARY, k=count))
