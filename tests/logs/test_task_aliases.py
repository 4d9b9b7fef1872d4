"""A verifiers task has its own id, and answers to its place in the data set too."""

import json

import pytest
from log_samples import chat, trace
from support import serving, user


@pytest.fixture
def log(tmp_path):
    tasks = [{"idx": 0, "id": "maths"}, {"idx": 1, "id": "words"}, {"idx": 2, "id": 1}]
    rows = [trace(chat(), task={"data": task}, id=f"t{task['idx']}") for task in tasks]
    (tmp_path / "results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "results.jsonl"


def served_as(server, pin):
    reply = server.chat([user("any")], f"/instances/{pin}/chat/completions")
    return reply.headers["x-replay-instance"] if reply.is_success else None


def test_a_pin_takes_either_name_and_an_id_comes_first(log):
    with serving(log) as server:
        assert [served_as(server, pin) for pin in ("maths", "0", "1", "2")] == ["maths", "maths", "1", "1"]


@pytest.mark.parametrize(("option", "left"), [("task", ["maths", None]), ("exclude_task", [None, "words"])])
def test_tasks_are_chosen_by_either_name(log, option, left):
    with serving(log, **{option: ["0"]}) as server:
        assert [served_as(server, pin) for pin in ("maths", "words")] == left
