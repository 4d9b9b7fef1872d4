"""Writes each workload the first time that it is needed, and finds it again afterwards."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import mini_logs
from cold import Shape, runs, write_lines, write_workload
from expected import Replies, replies_in_logs, replies_in_store, rows_of, texts_path, write_texts
from other_apis import OTHER_APIS

HOT_TASKS = 500
COLD_TASKS = 64
MINI_LOGS = 500
_SHORT_LIST = 4000  # requests: enough for a load of 1,000 streams


@dataclass(frozen=True)
class Workload:
    logs: tuple[Path, ...]
    folder: Path  # holds stream.jsonl or plain.jsonl or both, each with the texts of its replies
    repeats: bool = False  # whether a load may ask a request again
    api: str = "chat"


@dataclass(frozen=True)
class Workloads:
    home: Path
    hot_script: Path
    cold_script: Path
    scale: float

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    @property
    def hot(self) -> Workload:
        folder = self._from_script(self.hot_script, HOT_TASKS, lambda made: replies_in_store(made / "store.jsonl"))
        return Workload((folder / "store.jsonl",), folder, repeats=True)

    @property
    def cold(self) -> Workload:
        folder = self._from_script(self.cold_script, COLD_TASKS, lambda made: replies_in_logs(made / "logs.jsonl"))
        return Workload((folder / "logs.jsonl",), folder)

    def cold_over(self, api: str) -> Workload:
        chat = self.cold.folder / "stream.jsonl"

        def write(folder: Path) -> None:
            write_lines(folder / chat.name, map(OTHER_APIS[api], islice(rows_of(chat), _SHORT_LIST)))
            shutil.copy(texts_path(chat), folder)

        return replace(self.cold, folder=self._kept(f"{chat.parent.name}-{api}", write), api=api)

    @property
    def cold_tenfold(self) -> Workload:
        """The same requests, with nine times as many other tasks loaded first."""
        shape = Shape(9 * self.scaled(COLD_TASKS), name="other")
        folder = self._kept(f"other-{shape.tasks}", lambda made: write_lines(made / "logs.jsonl", runs(shape)))
        return replace(self.cold, logs=(folder / "logs.jsonl", *self.cold.logs))

    @property
    def cold_with_openings(self) -> Workload:
        """After every tenth request, its task's first one too: only that has several replies to deal."""
        chat = self.cold.folder / "stream.jsonl"

        def bodies() -> Iterator[dict]:
            for number, body in enumerate(rows_of(chat)):
                yield body
                if number % 10 == 0:
                    yield {**body, "messages": body["messages"][:2]}

        def write(folder: Path) -> None:
            write_lines(folder / chat.name, bodies())
            write_texts(folder / chat.name, replies_in_logs(*self.cold.logs))

        return replace(self.cold, folder=self._kept(f"{chat.parent.name}-openings", write), repeats=True)

    def of_shape(self, shape: Shape) -> Workload:
        def write(folder: Path) -> None:
            write_workload(folder, shape)
            _write_both_texts(folder, replies_in_logs(folder / "logs.jsonl"))

        folder = self._kept(f"{shape.name}-{shape.tasks}x{shape.attempts}", write)
        return Workload((folder / "logs.jsonl",), folder)

    @property
    def mini(self) -> Workload:
        count = self.scaled(MINI_LOGS)
        folder = self._kept(f"mini-{count}", lambda made: mini_logs.write(made, count))
        return Workload((folder / "logs",), folder)

    def _from_script(self, script: Path, tasks: int, replies: Callable[[Path], Replies]) -> Path:
        def write(folder: Path) -> None:
            subprocess.run([sys.executable, "-B", script, folder, str(self.scaled(tasks))], check=True)
            _write_both_texts(folder, replies(folder))

        return self._kept(f"{script.stem}-{self.scaled(tasks)}", write)

    def _kept(self, name: str, write: Callable[[Path], None]) -> Path:
        folder, unfinished = self.home / name, self.home / f"{name}.unfinished"
        if not folder.exists():
            print(f"writing the workload {name}", file=sys.stderr)
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            write(unfinished)
            unfinished.rename(folder)
        return folder


def _write_both_texts(folder: Path, replies: Replies) -> None:
    """The two files hold the same requests."""
    write_texts(folder / "stream.jsonl", replies)
    shutil.copy(texts_path(folder / "stream.jsonl"), texts_path(folder / "plain.jsonl"))
