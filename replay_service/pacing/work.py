"""What a request and its recorded reply ask of an engine: the prompt's blocks, and how many tokens to generate."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

from replay_service import jsontext
from replay_service.dialects.base import Split
from replay_service.identity import History, digest, identity
from replay_service.memo import Memo
from replay_service.pacing.engine import Work
from replay_service.pacing.pieces import split_builtin
from replay_service.trajectory import Reasoning, Tool, Turn, Usage

_REMEMBERED_BLOCKS = 200_000
_SAMPLE_EVERY = 700  # characters. The sample is a seventh, and is cut at spaces where there are any
_WORDS_END = r"(?:[^ ]{0,20}(?= ))?"
_SAMPLED = re.compile(rf"(.{{1,100}}{_WORDS_END}).{{0,{_SAMPLE_EVERY - 100}}}{_WORDS_END}", re.DOTALL)
_LEAST_CHARACTERS_PER_TOKEN = 3
_MOST_PIECES_PER_TOKEN = 3  # beyond that the usage is wrong: some agents log it before the reply has ended


class TooMuchText(Exception):
    """More characters would have to be tokenized than the caller has time for."""


class WorkCounter:
    """Each message is a block, and so are the tools. Threads may share it."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._ends: Memo[int] = Memo(_REMEMBERED_BLOCKS)  # by a block's key: the tokens up to its end
        self._salt = 0

    def forget_prefixes(self) -> None:
        """Later prompts share nothing with earlier ones, even with those that are still running."""
        self._salt += 1

    def prompt(self, history: History, tools: Sequence[Tool], turn: Turn, most_text: float = math.inf) -> Work:
        """Its size is that in the turn's usage, or else its tokens. `with_output` adds the rest."""
        digests, texts = parts_of(history, tools)
        chain = accumulate([*digests, identity(turn.as_message())], lambda *pair: hash(pair), initial=self._salt)
        _, *keys, reply_key = chain
        ends = self._ends_of(keys, texts, turn.usage.prompt_tokens if turn.usage else 0, most_text)
        blocks = [(key, end - start) for key, (start, end) in zip(keys, pairwise([0, *ends]), strict=True)]
        return Work(blocks, ends[-1], reply_key)

    def _ends_of(
        self, keys: Sequence[int], texts: Sequence[Callable[[], str]], recorded: int, most_text: float
    ) -> list[int]:
        """A block keeps the size that it first got, so a request finds exactly its predecessor's tokens cached."""
        ends: list[int] = []
        while len(ends) < len(keys) and (end := self._ends.find(keys[len(ends)])):
            ends.append(end)
        known, start = len(ends), ends[-1] if ends else 0
        new = [text() for text in texts[known:]]
        if recorded:  # the new blocks share its rest by their lengths. What their text cannot explain is the last's
            rate = min(max(recorded - start, 0) / (sum(map(len, new)) or 1), 1 / _LEAST_CHARACTERS_PER_TOKEN)
            sizes = [round(len(text) * rate) for text in new]
        elif sum(map(len, new)) > most_text:
            raise TooMuchText
        else:
            sizes = list(map(self._tokens_in, new))
        ends += [start + size for size in accumulate(max(size, 1) for size in sizes)]
        if recorded:
            ends = [*(min(end, recorded) for end in ends[:-1]), recorded]
        self._ends.get_all(keys[known:], ends[known:], int)
        return ends

    def _tokens_in(self, text: str) -> int:
        """A real tokenizer gets only a sample of a long text. All of it would cost half as much as the reply does."""
        sample = text
        if self._split is not split_builtin and len(text) > 2 * _SAMPLE_EVERY:
            sample = "".join(_SAMPLED.findall(text))
        return round(sum([tokens for _, tokens in self._split(sample)]) * len(text) / (len(sample) or 1))


def parts_of(history: History, tools: Sequence[Tool]) -> tuple[list[int], list[Callable[[], str]]]:
    """A prompt's parts in their order: the digest of each, and what reads its text."""
    digests = list(history.identities)
    texts: list[Callable[[], str]] = [partial(_text_at, history, place) for place in range(len(digests))]
    if tools or not digests:  # chat templates put them after the system prompt
        place = int(history.roles[:1] == b"s")
        digests.insert(place, digest(tools))
        texts.insert(place, lambda: jsontext.dumps(tools).decode())
    return digests, texts


def _text_at(history: History, position: int) -> str:
    message = history.message(position)
    return message.text + "".join([call.name + call.arguments for call in message.calls])


def with_output(work: Work, turn: Turn, pieces: int) -> Work:
    """`pieces` is our own count of the reply's tokens. The usage's count comes first."""
    usage, pieces = turn.usage or Usage(), max(pieces, 1)
    output = usage.completion_tokens
    unseen = 0 if turn.reasoning else usage.reasoning_tokens  # a summary of it only makes the whole reply slower
    if output * _MOST_PIECES_PER_TOKEN < pieces or output <= unseen:
        output = unseen + pieces
    if not (unseen or turn.reasoning) and any(isinstance(part, Reasoning) for part in turn.parts):
        unseen = max(output - pieces, 0)  # it is encrypted, and not counted apart
    return work._replace(output=output, unseen=unseen, is_cut_off=turn.finish_reason == "length")
