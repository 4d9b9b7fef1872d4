"""Different tasks under one id or one hash."""

import pytest
from log_samples import assistant, atif, atif_step, mini, trace, user, write
from support import serving

from replay_service.catalog.keys import hash_key
from replay_service.catalog.readiness import summaries
from replay_service.catalog.store import Catalog
from replay_service.errors import UserError
from replay_service.experiments.recordings import Recordings
from replay_service.experiments.sweep.plan import plan
from replay_service.experiments.sweep_folder import Sweep
from replay_service.settings import Settings
from replay_service.trajectory import Message


def said(task):
    return [user(task), assistant(f"Re: {task}")]


def rows(folder, **settings):
    with Catalog.of(Settings(paths=(folder,), **settings)) as catalog:
        return list(summaries(catalog))


def tau(task, policy):
    return {"task_id": 0, "traj": [{"role": "system", "content": policy}, *said(task)]}


ROWS = {
    "verifiers v0": lambda task: {"example_id": 0, "prompt": task, "completion": f"Re: {task}", "reward": 1},
    "verifiers v1": lambda task: trace(said(task)),
    "messages": lambda task: {"instance_id": "0", "messages": said(task)},
    "tau-bench": lambda task: tau(task, f"The policy on {task}"),
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_tasks_that_share_an_id_are_no_attempts_of_each_other(tmp_path, row):
    write(tmp_path / "a.jsonl", [row("birds"), row("birds")])
    write(tmp_path / "b.jsonl", row("sums"))
    first, second, other = rows(tmp_path)
    assert [(each.instance_id, each.attempt) for each in (first, second, other)] == [("0", 0), ("0", 1), ("0", 0)]
    assert first.key == second.key != other.key
    assert "shared id" in other.notes
    assert (len(rows(tmp_path, task=("0",))), len(rows(tmp_path, task=(other.key,)))) == (3, 1)


def test_each_is_served_under_the_id_and_under_its_own_name(tmp_path):
    write(tmp_path / "a.jsonl", [ROWS["verifiers v0"](task) for task in ("birds", "sums")])
    with serving(tmp_path) as service:
        for task, row in zip(("birds", "sums"), rows(tmp_path), strict=True):
            for name in ("0", row.key):
                reply = service.chat([Message("user", task)], f"/instances/{name}/attempts/0/v1/chat/completions")
                assert reply.json()["choices"][0]["message"]["content"] == f"Re: {task}"


def test_a_task_that_is_worded_in_two_ways_stays_one(tmp_path):
    write(tmp_path / "tau.jsonl", [tau("My flight is late.", "Airline"), tau("Hi, about my flight.", "Airline")])
    write(tmp_path / "mini.jsonl", [{**mini(said(f"{verb} it.")), "instance_id": "lib-7"} for verb in ("Fix", "Mend")])
    assert [(row.key, row.attempt) for row in rows(tmp_path)] == [("lib-7", 0), ("lib-7", 1), ("0", 0), ("0", 1)]


def test_harbor_tasks_of_one_name_differ_by_data_set_and_text(tmp_path):
    for folder, source, task in (("a", "one", "Sum."), ("b", "one", "Please sum."), ("c", "two", "Sort.")):
        write(tmp_path / folder / "result.json", {"task_name": "t", "config": {"task": {"source": source}}})
        steps = [{"source": "user", "message": task}, atif_step("Done.")]
        write(tmp_path / folder / "agent/trajectory.json", {**atif([]), "steps": steps})
    assert [row.attempt for row in rows(tmp_path)] == [0, 1, 0]


def test_a_hash_pins_the_task_that_it_names(tmp_path):
    with_id = {"instance_id": "other", "messages": [user("birds"), assistant("A heron.")]}
    with serving(write(tmp_path / "a.jsonl", [{"messages": said("birds")}, with_id]), on_repeat="last") as service:
        reply = service.chat(
            [Message("user", "birds")], f"/instances/{hash_key('birds')}/attempts/0/v1/chat/completions"
        )
    assert reply.json()["choices"][0]["message"]["content"] == "Re: birds"


def test_a_job_refuses_tasks_that_it_could_not_tell_apart(tmp_path):
    write(tmp_path / "a.jsonl", [ROWS["verifiers v0"](task) for task in ("birds", "sums")])
    settings = Settings(paths=(tmp_path,))
    sweep = Sweep(id="s", settings=settings, levels=[1], command=["true"], directory=".", job=True)
    with Catalog.of(settings) as catalog, pytest.raises(UserError, match="shares its id with another task"):
        plan(sweep, Recordings(catalog), [])
