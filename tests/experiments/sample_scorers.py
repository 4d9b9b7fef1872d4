import asyncio
import itertools
import threading
from pathlib import Path

_draws = itertools.cycle([1.0, 2.0, 3.0])
_three_at_once = threading.Barrier(3)
_under_way = []


def answered(trial):
    return Path(trial["directory"], "answer").read_text() == trial["reply"]


def turns(trial):
    return {"turns": len(trial.pop("trajectory")["turns"]), "prompt": len(trial["prompt"])}


def judge(trial):
    return next(_draws)


def picky(trial):
    return {"a": lambda: 1 / 0, "b": lambda: float("nan"), "c": lambda: next(iter([])), "d": lambda: "1"}[
        trial["instance"]
    ]()


def together(trial):
    return _three_at_once.wait(20)


async def crowd(trial):
    _under_way.append(trial)
    await asyncio.sleep(0.01)
    seen = len(_under_way)
    _under_way.pop()
    return seen
