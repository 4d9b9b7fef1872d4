"""An engine's KV pool. It only counts tokens.

Running requests hold blocks, and share those that they have in common. A block that nobody holds stays cached until
its room is needed, the least recently used going first.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

# A part of a prompt: a key that stands for it and for all that comes before it, and its tokens.
Block = tuple[Hashable, int]


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.free = size  # what no running request holds. The cached blocks lie there
        self._held: dict[Hashable, list[int]] = {}  # a block's tokens, and how many requests hold it
        self._cached: OrderedDict[Hashable, int] = OrderedDict()
        self._cached_tokens = 0

    def needed_for(self, blocks: Sequence[Block]) -> int:
        return sum([tokens for key, tokens in blocks if key not in self._held])

    def hold(self, blocks: Sequence[Block]) -> int:
        """Gives the prefix hit: how many tokens at their start were here already."""
        hit, is_unbroken = 0, True
        for key, tokens in blocks:
            if held := self._held.get(key):
                found = held[0]
                held[1] += 1
            else:
                found = self._cached.pop(key, 0)
                self._cached_tokens -= found
                self._held[key] = [tokens, 1]
                self.free -= tokens
            if is_unbroken:
                hit += min(found, tokens)
                is_unbroken = found >= tokens
        return hit

    def release(self, blocks: Sequence[Block], computed: int) -> None:
        """Their first `computed` tokens stay cached, and the last of those will be the first to go."""
        start = sum([tokens for _, tokens in blocks])
        for key, tokens in reversed(blocks):
            start -= tokens
            held = self._held[key]
            held[1] -= 1
            if not held[1]:
                del self._held[key]
                self.free += held[0]
                self.cache(key, min(held[0], computed - start))

    def grow(self, tokens: int) -> None:
        """Take room for generated tokens, or give it back. Cached tokens that no longer fit are evicted."""
        self.free -= tokens
        while self._cached and (excess := self._cached_tokens - self.free) > 0:
            key, size = next(iter(self._cached.items()))
            self._cached_tokens -= min(size, excess)
            if size > excess:
                self._cached[key] -= excess
            else:
                del self._cached[key]

    def cache(self, key: Hashable, tokens: int) -> None:
        if tokens > 0 and key not in self._held:
            self._cached_tokens += tokens - self._cached.pop(key, 0)
            self._cached[key] = tokens

    def clear_cache(self) -> None:
        self._cached.clear()
        self._cached_tokens = 0
