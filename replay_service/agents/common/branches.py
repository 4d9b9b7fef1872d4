"""Sessions whose lines name their parents form a tree. One branch is the conversation, and the user left the others."""

from collections.abc import Hashable

from replay_service.agents.common.lost_lines import LogLine, worst_of


class LineTree:
    """Lines with a `uuid` and a `parentUuid`, in file order. Sound files also name parents that they do not hold."""

    def __init__(self) -> None:
        self.lines: list[LogLine] = []
        self.parents: list[int] = []  # -1: none
        self._positions: dict[Hashable, int] = {}

    def __contains__(self, uuid: Hashable) -> bool:
        return uuid in self._positions

    def add(self, line: LogLine, parent: Hashable = None, is_root: bool = False) -> None:
        """Without a known parent, a line follows the one before."""
        self.parents.append(-1 if is_root else self._positions.get(parent, len(self.lines) - 1))
        if not line.damage and (uuid := line.record.get("uuid")):
            self._positions[uuid] = len(self.lines)
        self.lines.append(line)

    def add_lost(self, uuid: Hashable, damaged: list[LogLine]) -> None:
        """Stand in for a parent that may have been one of the `damaged` lines."""
        self.add(worst_of(damaged))
        self._positions[uuid or object()] = len(self.lines) - 1

    def branch(self, steps: list[Hashable]) -> list[int]:
        """The positions of the lines that lead to the last step, and of those that hang on them.

        `steps` has for each line the prompt or the reply that it is part of, or else None. Parallel tool calls fork
        the chain too, so a side branch is left out only from where it starts another step.
        """
        path, at = set(), max((at for at, step in enumerate(steps) if step is not None), default=-1)
        while at >= 0:
            path.add(at)
            at = self.parents[at]
        taken = {None, *(steps[at] for at in path)}
        left: set[int] = set()
        for at, parent in enumerate(self.parents):
            if parent in left or steps[at] not in taken:
                left.add(at)
        return [at for at in range(len(self.lines)) if at not in left]
