"""Real text for the workloads: the docstrings and the source of the standard library of the Python that runs this."""

import ast
import random
import re
import sysconfig
from functools import cache
from pathlib import Path

_CHARACTERS_PER_TOKEN = 4
_NOT_PLAIN = re.compile(r"[^\n -~]")  # servers escape these in different ways, and load.c compares escaped text


@cache
def _sources() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    packages = ("asyncio", "email", "http", "logging", "unittest")
    files = [*library.glob("*.py"), *(file for name in packages for file in (library / name).glob("*.py"))]
    return [file.read_text(encoding="utf-8") for file in sorted(files)]


@cache
def _code() -> str:
    return "".join(_sources())


@cache
def _docstrings() -> str:
    kinds = ast.Module | ast.ClassDef | ast.FunctionDef
    nodes = (node for source in _sources() for node in ast.walk(ast.parse(source)) if isinstance(node, kinds))
    return re.sub(" +", " ", _NOT_PLAIN.sub("", "\n".join(filter(None, map(ast.get_docstring, nodes)))))


def _part_of(text: str, draws: random.Random, tokens: int) -> str:
    size = tokens * _CHARACTERS_PER_TOKEN
    start = draws.randrange(len(text) - size)
    return text[start : start + size].strip()


def prose(draws: random.Random, tokens: int) -> str:
    return _part_of(_docstrings(), draws, tokens)


def code(draws: random.Random, tokens: int) -> str:
    return _part_of(_code(), draws, tokens)
