"""Look-up tables that take a few bytes an entry. Dicts would take more memory than all else together."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Iterator, Sequence

_BUCKETS = 256  # sorted one at a time, so that sorting needs little memory


class SortedTable:
    """From a hash to numbers, in the order that they were added."""

    def __init__(self) -> None:
        self._keys = [array("q") for _ in range(_BUCKETS)]
        self._values = [array("i") for _ in range(_BUCKETS)]
        self._later: dict[int, list[int]] | None = None  # what came after `sort`

    def add(self, keys: Iterable[int], value: int) -> None:
        for key in keys:
            if self._later is None:
                bucket = key % _BUCKETS
                self._keys[bucket].append(key)
                self._values[bucket].append(value)
            else:
                self._later.setdefault(key, []).append(value)

    def sort(self) -> None:
        """Before the first `get`."""
        for bucket, (keys, values) in enumerate(zip(self._keys, self._values, strict=True)):
            order = sorted(range(len(keys)), key=keys.__getitem__)
            self._keys[bucket] = array("q", map(keys.__getitem__, order))
            self._values[bucket] = array("i", map(values.__getitem__, order))
        self._later = {}

    def get(self, key: int) -> Sequence[int]:
        keys = self._keys[key % _BUCKETS]
        start = bisect_left(keys, key)
        found = self._values[key % _BUCKETS][start : bisect_right(keys, key, start)]
        return [*found, *self._later[key]] if self._later and key in self._later else found


class ScannedTable:
    """From a key to the groups that hold it. A look-up is a scan in C, so this is for rare ones."""

    def __init__(self) -> None:
        self._hashes = bytearray()
        self._ends = array("q")

    def append(self, keys: Iterable[Hashable]) -> None:
        """Those of the next group."""
        self._hashes += array("q", map(hash, keys))
        self._ends.append(len(self._hashes))

    def find(self, key: Hashable) -> Iterator[int]:
        wanted, start = array("q", [hash(key)]), 0
        while (found := self._hashes.find(wanted, start)) >= 0:
            number = bisect_right(self._ends, found)
            yield number
            start = self._ends[number]
