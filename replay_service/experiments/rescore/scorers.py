"""Loads the user's scorers, and calls them so that no fault of theirs is lost or fatal."""

import asyncio
import copy
import importlib
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, SupportsFloat

from msgspec import Struct

from replay_service.errors import UserError


class Score(Struct):
    """One call of one scorer."""

    scorer: str
    repeat: int
    values: dict[str, float]  # a bare number is under "score"
    error: str | None = None


@dataclass(frozen=True)
class Scorer:
    name: str
    function: Callable[[dict[str, Any]], Any]

    async def score(self, trial: dict[str, Any], repeat: int, threads: Executor) -> Score:
        try:
            # Each call gets a copy of its own: one that changes the trial must not change the next one's score.
            result = await asyncio.get_running_loop().run_in_executor(threads, self._call, copy.deepcopy(trial))
            return Score(self.name, repeat, _values_of(await result if inspect.isawaitable(result) else result))
        except (Exception, SystemExit) as error:
            return Score(self.name, repeat, {}, f"{type(error).__name__}: {error}")

    def _call(self, trial: dict[str, Any]) -> Any:
        try:
            return self.function(trial)
        except StopIteration as error:  # a future cannot hold this one, and would never end
            raise RuntimeError("the scorer raised StopIteration") from error


def load_scorer(name: str) -> Scorer:
    module, _, attribute = name.rpartition(":")
    if not module or not attribute:
        raise UserError(f"--scorer takes MODULE:FUNCTION, not {name!r}")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        function: Any = reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot load the scorer {name}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise UserError(f"the scorer {name} is not a function")
    return Scorer(name, function)


def _values_of(result: Any) -> dict[str, float]:
    named = result if isinstance(result, Mapping) and result else {"score": result}
    for value in named.values():
        if not isinstance(value, SupportsFloat) or not math.isfinite(value):
            raise ValueError(f"a score must be a finite number, or a dict of them, not {value!r:.80}")
    return {str(name): float(value) for name, value in named.items()}
