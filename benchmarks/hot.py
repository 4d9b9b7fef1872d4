"""The hot workload: a benchmaker store, and 600 requests that a load repeats. Run as `hot.py FOLDER TASKS`."""

import json
import random
import sys
from pathlib import Path

from prose import words

TURNS = 30
PLAYED_TASKS = 20


def store_row(name: str, replies: list[str]) -> dict:
    turns = [
        {
            "content": reply,
            "tool_calls": [{"id": f"{name}.{number}", "name": "bash", "arguments": {"command": "make"}}],
            "tool_results": [{"name": "bash", "status": 0}],
            "finish_reason": "tool_calls",
            "usage": {"prompt_tokens": 1000 * (number + 1), "completion_tokens": reply.count(" ") + 1},
        }
        for number, reply in enumerate(replies)
    ]
    return {"key": name, "instance_id": name, "model": "synthetic", "turns": turns}


def histories(draws: random.Random, row: dict) -> list[list[dict]]:
    messages = [
        {"role": "system", "content": words(draws, 900)},
        {"role": "user", "content": f"# Task: {row['key']}\n{words(draws, 450)}"},
    ]
    for turn in row["turns"]:
        call = {"id": turn["tool_calls"][0]["id"], "type": "function"}
        call["function"] = {"name": "bash", "arguments": '{"command": "make"}'}
        output = "returncode: 0\n" + "\n".join(words(draws, 12) for _ in range(62))
        messages.append({"role": "assistant", "content": turn["content"], "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
    return [messages[: 2 + 2 * number] for number in range(len(row["turns"]))]


def write(folder: Path, tasks: int) -> None:
    draws = random.Random(1)
    replies = [words(draws, draws.randint(50, 350)) for _ in range(5000)]
    folder.mkdir(parents=True, exist_ok=True)
    played = []
    with (folder / "store.jsonl").open("w") as store:
        for number in range(tasks):
            row = store_row(f"load-{number}", draws.choices(replies, k=TURNS))
            store.write(json.dumps(row) + "\n")
            played += histories(draws, row) if number < PLAYED_TASKS else []
    draws.shuffle(played)
    for name, stream in (("stream", True), ("plain", False)):
        bodies = ({"model": "synthetic", "messages": messages, "stream": stream} for messages in played)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(body) + "\n" for body in bodies))


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2]))
