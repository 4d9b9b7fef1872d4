"""How long a session waits between a reply and its next request."""

import random
import re
from collections.abc import Callable

from replay_service.errors import UserError

Gap = Callable[[random.Random, float], float]  # given the recorded gap

_DURATION = r"(\d+(?:\.\d*)?|\.\d+)(ms|s|)"


def parse_gap(text: str) -> Gap:
    if text == "recorded":
        return lambda _, recorded: recorded
    if found := re.fullmatch(rf"(const|exp):{_DURATION}", text):
        mean = _seconds(found[2], found[3])
        if found[1] == "exp" and mean:
            return lambda draws, _: draws.expovariate(1 / mean)
        return lambda _draws, _recorded: mean
    if found := re.fullmatch(rf"uniform:{_DURATION}\.\.{_DURATION}", text):
        low, high = _seconds(found[1], found[2] or found[4]), _seconds(found[3], found[4])
        if low <= high:
            return lambda draws, _: draws.uniform(low, high)
    raise UserError(f"--inter-turn-gap {text!r} is none of const:2s, exp:1.5 (the mean), uniform:1s..3s, recorded")


def _seconds(number: str, unit: str) -> float:
    return float(number) / (1000 if unit == "ms" else 1)
