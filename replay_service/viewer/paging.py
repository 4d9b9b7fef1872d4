"""Which part of a long list a page shows, and the links to the other parts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

_NEIGHBOURS = 4  # pages linked on each side
_ALL_LINKED_UP_TO = 24


class PageLink(NamedTuple):
    start: int
    label: str
    follows_gap: bool


@dataclass(frozen=True, kw_only=True)
class Pager:
    wanted: int  # the item to start at. Beyond the end, the last page is shown
    size: int
    total: int
    label: Callable[[int], object] | None = None  # of the page that starts at an item; by default its number

    @property
    def start(self) -> int:
        return max(0, self.wanted if self.wanted < self.total else (self.total - 1) // self.size * self.size)

    @property
    def stop(self) -> int:
        return min(self.start + self.size, self.total)

    @property
    def shown(self) -> range:
        return range(self.start, self.stop)

    def links(self) -> list[PageLink]:
        count, current = -(-self.total // self.size), self.start // self.size
        reach = count if count <= _ALL_LINKED_UP_TO else _NEIGHBOURS
        pages = {0, count - 1, *range(max(0, current - reach), min(count, current + reach + 1))}
        return [
            PageLink(
                start=page * self.size,
                label=str(self.label(page * self.size) if self.label else page + 1),
                follows_gap=page > 0 and page - 1 not in pages,
            )
            for page in sorted(pages)
        ]
