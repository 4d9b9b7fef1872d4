"""Marks the words in which a request differs from its nearest recording."""

import re
from difflib import SequenceMatcher
from typing import NamedTuple

from replay_service.matching.explaining import Excerpt

_WORDS = re.compile(r"\w+ ?|\W")
_FEWEST_SHARED = 4  # characters. Fewer between two changes are chance, and would only break up the mark
_CLEARLY_SHARED = 40


class Stretch(NamedTuple):
    recorded: str
    sent: str
    differs: bool


def marked(excerpt: Excerpt) -> list[Stretch]:
    """Both texts, as stretches that are the same or different."""
    then, now = _WORDS.findall(excerpt.recorded), _WORDS.findall(excerpt.sent)
    if excerpt.after is None:  # the cut may have split a word
        then, now = then[:-1] or then, now[:-1] or now
    stretches = [Stretch(excerpt.before, excerpt.before, differs=False)]
    edits = SequenceMatcher(None, then, now).get_opcodes()
    for action, start, stop, sent_start, sent_stop in edits:
        old, new = "".join(then[start:stop]), "".join(now[sent_start:sent_stop])
        differs = action != "equal" or (len(old) < _FEWEST_SHARED and stretches[-1].differs and stop < len(then))
        if differs and stretches[-1].differs:
            before = stretches.pop()
            old, new = before.recorded + old, before.sent + new
        stretches.append(Stretch(old, new, differs))
    if excerpt.after is None and _has_ragged_end(stretches):
        stretches.pop()
    after = "…" if excerpt.after is None else excerpt.after
    return [*stretches, Stretch(after, after, differs=False)]


def _has_ragged_end(stretches: list[Stretch]) -> bool:
    """After a change of length, two texts that agree again are cut at different words. That is no difference."""
    if len(stretches) < 4 or (stretches[-1].recorded and stretches[-1].sent):
        return False
    return len(stretches[-2].recorded) > _CLEARLY_SHARED
