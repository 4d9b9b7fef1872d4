"""The logs that are served, the requests that are sent, and the text that each request must get."""

import json
import random
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from prose import code, prose

TASKS, ATTEMPTS, TURNS = 64, 16, 40
RUNS_REPLAYED, RUNS_AT_ONCE = 400, 10
STREAMED_REQUESTS = 8000
STORE_TASKS, STORE_TURNS, STORE_TASKS_REPLAYED = 500, 30, 20

Messages = list[dict]
Asked = tuple[Messages, list[str]]  # a request, and the replies that are right


@dataclass(frozen=True)
class Workload:
    logs: tuple[Path, ...]
    folder: Path  # holds stream.jsonl and plain.jsonl, each with the texts of its replies
    repeats: bool = False  # whether a load may ask a request again


@dataclass(frozen=True)
class Workloads:
    """Each is written the first time that it is needed."""

    home: Path

    @property
    def sweep(self) -> Workload:
        folder = self._kept("sweep", _write_sweep)
        return Workload((folder / "logs.jsonl",), folder)

    @property
    def tenfold(self) -> Workload:
        """The sweep's requests, with nine times as many other tasks loaded first."""
        other = self._kept("other", lambda folder: _write_rows(folder / "logs.jsonl", _runs("other", 9 * TASKS)))
        return Workload((other / "logs.jsonl", *self.sweep.logs), self.sweep.folder)

    @property
    def store(self) -> Workload:
        """For benchmaker, which holds one attempt of a task and no prompts."""
        folder = self._kept("store", _write_store)
        return Workload((folder / "store.jsonl",), folder, repeats=True)

    def _kept(self, name: str, write: Callable[[Path], None]) -> Path:
        folder, unfinished = self.home / name, self.home / f"{name}.unfinished"
        if not folder.exists():
            print(f"writing the workload {name}", file=sys.stderr)
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            write(unfinished)
            unfinished.rename(folder)
        return folder


def _run(draws: random.Random, opening: Messages, turns: int) -> Messages:
    messages = list(opening)
    for _ in range(turns):
        function = {"name": "bash", "arguments": json.dumps({"command": f"sed -n {draws.randrange(9999)},+80p a.py"})}
        call = {"id": f"call_{draws.randbytes(8).hex()}", "type": "function", "function": function}
        output = f"returncode: 0\n{code(draws, 850)}\ntook {draws.random():.4f}s"
        messages.append({"role": "assistant", "content": prose(draws, draws.randint(50, 350)), "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
    return messages


def _runs(name: str, tasks: int) -> Iterator[dict]:
    draws = random.Random(name)
    system = {"role": "system", "content": prose(draws, 1200)}
    for task in range(tasks):
        opening = [system, {"role": "user", "content": prose(draws, 500)}]
        for _ in range(ATTEMPTS):
            yield {"instance_id": f"{name}-{task}", "messages": _run(draws, opening, TURNS)}


def _write_sweep(folder: Path) -> None:
    draws, runs = random.Random(1), list(_runs("sweep", TASKS))
    _write_rows(folder / "logs.jsonl", runs)
    first_replies = {run["instance_id"]: [] for run in runs}
    for run in runs:
        first_replies[run["instance_id"]].append(run["messages"][2]["content"])

    def again(message: dict) -> dict:
        """As in any real replay, some tools print something new."""
        if message["role"] != "tool" or draws.random() > 1 / 3:
            return message
        return {**message, "content": f"{message['content'].rpartition(' ')[0]} {1 + draws.random():.4f}s"}

    replayed = [(run["instance_id"], list(map(again, run["messages"]))) for run in draws.sample(runs, RUNS_REPLAYED)]
    asked = [
        (messages[: 2 + 2 * turn], [messages[2 + 2 * turn]["content"]] if turn else first_replies[task])
        for start in range(0, RUNS_REPLAYED, RUNS_AT_ONCE)
        for turn in range(TURNS)
        for task, messages in replayed[start : start + RUNS_AT_ONCE]
    ]
    _write_requests(folder, asked)


def _write_store(folder: Path) -> None:
    draws, rows, asked = random.Random(1), [], []
    system = {"role": "system", "content": prose(draws, 1200)}
    for task in range(STORE_TASKS):
        name = f"load-{task}"
        messages = _run(
            draws, [system, {"role": "user", "content": f"# Task: {name}\n{prose(draws, 500)}"}], STORE_TURNS
        )
        rows.append(
            {"key": name, "instance_id": name, "model": "recorded", "turns": list(map(_stored, messages[2::2]))}
        )
        if task < STORE_TASKS_REPLAYED:
            asked += [(messages[:size], [messages[size]["content"]]) for size in range(2, len(messages), 2)]
    draws.shuffle(asked)
    _write_rows(folder / "store.jsonl", rows)
    _write_requests(folder, asked)


def _stored(reply: dict) -> dict:
    (call,) = reply["tool_calls"]
    return {
        "content": reply["content"],
        "tool_calls": [{"id": call["id"], "name": "bash", "arguments": json.loads(call["function"]["arguments"])}],
        "tool_results": [{"name": "bash", "status": 0}],
        "finish_reason": "tool_calls",
        "usage": {"prompt_tokens": 1000, "completion_tokens": len(reply["content"]) // 4},
    }


def _write_requests(folder: Path, asked: list[Asked]) -> None:
    for name, some in (("stream", asked[:STREAMED_REQUESTS]), ("plain", asked)):
        bodies = ({"model": "recorded", "messages": messages, "stream": name == "stream"} for messages, _ in some)
        _write_rows(folder / f"{name}.jsonl", bodies)
        texts = ("\t".join(json.dumps(reply)[1:-1] for reply in right) + "\n" for _, right in some)
        (folder / f"{name}.jsonl.texts").write_text("".join(texts))


def _write_rows(path: Path, rows: Iterable[dict]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
