"""The cold workload, shaped like a real sweep. Run as `cold.py FOLDER TASKS`.

Each task has 16 attempts of 40 turns, logged with their prompts and tool output: 64 tasks make 194 MB. No prompt names
its task, and no two requests ask for the same turn.
"""

import json
import random
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from prose import words


@dataclass(frozen=True)
class Shape:
    tasks: int
    attempts: int = 16
    turns: int = 40
    asked_of_each_run: int = 8
    reply_words: tuple[int, int] = (50, 350)
    output_lines: int = 60
    unique_call_ids: bool = True  # else every run numbers its calls from 0
    name: str = "sweep"  # of the tasks, and the seed


def runs(shape: Shape) -> Iterator[dict]:
    draws = random.Random(shape.name)
    system = {"role": "system", "content": words(draws, 900)}
    outputs = [
        "returncode: 0\n" + "\n".join(words(draws, draws.randint(7, 11)) for _ in range(shape.output_lines))
        for _ in range(200)
    ]
    for task in range(shape.tasks):
        statement = {"role": "user", "content": words(draws, 360)}
        for _ in range(shape.attempts):
            messages = [system, statement]
            for turn in range(shape.turns):
                call_id = f"call_{draws.randbytes(8).hex() if shape.unique_call_ids else turn}"
                arguments = json.dumps({"command": f"make {draws.randrange(100_000)}"})
                call = {"id": call_id, "type": "function", "function": {"name": "bash", "arguments": arguments}}
                reply = words(draws, draws.randint(*shape.reply_words))
                messages.append({"role": "assistant", "content": reply, "tool_calls": [call]})
                messages.append({"role": "tool", "tool_call_id": call_id, "content": draws.choice(outputs)})
            yield {"instance_id": f"{shape.name}-{task}", "messages": messages}


def write_lines(path: Path, rows: Iterable[dict]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_workload(folder: Path, shape: Shape) -> None:
    draws, logged = random.Random(1), list(runs(shape))
    histories = [
        run["messages"][: 2 + 2 * turn]
        for run in logged
        for turn in draws.sample(range(1, shape.turns), shape.asked_of_each_run)
    ]
    draws.shuffle(histories)
    folder.mkdir(parents=True, exist_ok=True)
    write_lines(folder / "logs.jsonl", logged)
    for name, stream in (("stream", True), ("plain", False)):
        bodies = ({"model": "synthetic", "messages": messages, "stream": stream} for messages in histories)
        write_lines(folder / f"{name}.jsonl", bodies)


if __name__ == "__main__":
    write_workload(Path(sys.argv[1]), Shape(int(sys.argv[2])))
