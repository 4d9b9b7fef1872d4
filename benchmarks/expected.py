"""Works out each request's right reply from the logs alone, and writes it where load.c looks for it."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from hot import PLAYED_TASKS

Replies = Callable[[list[dict]], list[str]]  # a request's messages to the texts that are right


def rows_of(path: Path) -> Iterator[dict]:
    with path.open() as lines:
        yield from map(json.loads, lines)


def played_rows(store: Path) -> list[dict]:
    return list(islice(rows_of(store), PLAYED_TASKS))


def replies_in_store(store: Path) -> Replies:
    turns = {row["key"]: row["turns"] for row in played_rows(store)}
    return lambda messages: [turns[messages[1]["content"].split()[2]][len(messages) // 2 - 1]["content"]]


def replies_in_logs(logs: Path) -> Replies:
    """A run is known by its last reply, which is random text. Before any reply, each attempt's first one is right."""
    following = defaultdict(list)
    for row in rows_of(logs):
        before = row["messages"][1]["content"]
        for reply in row["messages"][2::2]:
            following[before].append(reply["content"])
            before = reply["content"]
    known = dict(following)
    return lambda messages: known[messages[max(1, len(messages) - 2)]["content"]]


def texts_path(requests: Path) -> Path:
    return requests.with_name(f"{requests.name}.texts")


def write_texts(requests: Path, replies: Replies) -> None:
    texts_path(requests).write_text("".join("\t".join(replies(body["messages"])) + "\n" for body in rows_of(requests)))
