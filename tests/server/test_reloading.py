"""Logs that come, change and go while the service runs, and the catalog that outlives it."""

import asyncio
import errno
import gc
import json
import os
import shutil
import signal
import sqlite3
import stat
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from msgspec.structs import replace as with_fields
from support import (
    ManualClock,
    Served,
    chat_body,
    history,
    serving,
    store,
    task,
    text_of,
    trajectory,
    turn,
    user,
    wait_until,
)

from replay_service.catalog import store as catalog_store
from replay_service.catalog.kept import kept_catalog
from replay_service.catalog.load import LoadReport
from replay_service.catalog.store import Catalog
from replay_service.catalog.syncing import Sync
from replay_service.errors import UserError
from replay_service.process.service import running_service
from replay_service.server.metrics import Metrics
from replay_service.server.reloading import LiveCatalog
from replay_service.settings import Settings

GO = [user("Go")]


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


def attempt(*replies):
    return trajectory(*(step for reply in replies for step in (user("Go"), turn(reply))), instance_id="t")


def attempts_in(catalog):
    return {catalog.reply(catalog.first_call(run)).as_message().text: run.attempt for run in catalog.recordings()}


def synced(catalog, settings):
    sync = Sync(catalog, replace(settings, skip_damaged=True), LoadReport())
    sync.run(retries=False)
    return sync


def restarted(settings):
    """The attempts' numbers after a start, and how many recordings it read."""
    path, report = settings.catalog, LoadReport()
    with kept_catalog(path, settings), Catalog.of(settings, report, path, exists=True) as catalog:
        return attempts_in(catalog), report.read.total()


def test_a_reload_takes_in_changes_while_a_stream_goes_on(logs):
    store(logs / "b.jsonl", attempt("first of all"))
    store(logs / "c.jsonl", task("c", 2))
    with serving(logs, clock=(clock := ManualClock()), time_to_first_token=1000) as server:

        def pinned(number):
            with server.http.stream("POST", f"/instances/t/attempts/{number}/v1/chat/completions", json=body) as reply:
                clock.move_to(clock.time + 10)
                return reply.read()

        body = chat_body(GO, stream=True)
        with server.http.stream("POST", "/v1/chat/completions", json=body) as under_way:
            store(logs / "a.jsonl", attempt("second"))
            (logs / "b.jsonl").unlink()
            (logs / "half.json").write_text('{"messages": [{"role": "us')
            answer = server.http.post("/reload").json()
            clock.move_to(10)
            assert b"all" in under_way.read()
        assert (answer["read"], answer["removed"], answer["trajectories"]) == (2, 1, 2)
        assert ["half.json" in reason for reason in answer["skipped"]] == [True]
        assert server.metric("replay_skipped_files") == 1
        assert b"no recorded attempt 0" in pinned(0)
        assert b"second" in pinned(1)
        assert "1 task found" in server.http.get("/?q=go").text

        shutil.rmtree(logs)
        assert server.http.post("/reload").status_code == 503
        assert b"second" in pinned(1)
        assert server.metric("replay_reload_failures_total") == 1


def test_the_first_reload_frees_the_old_catalog_where_no_call_waits_for_it(logs):
    store(logs / "a.jsonl", attempt("a"))
    with ExitStack() as cleanup:
        live, freed = LiveCatalog(Settings(paths=(logs,)), Metrics(1), cleanup), []
        weakref.finalize(live.current(), lambda: freed.append((threading.current_thread().name, live._lock.locked())))
        asyncio.run(live.reload())
        assert freed == [("reload_0", False)]


def test_a_changed_reply_is_not_served_from_the_cache_and_a_new_attempt_joins_the_deal(logs):
    def run(command):
        return trajectory(user("Go"), turn("", "call_1", command=command), instance_id="t")

    def commands(count):
        replies = (server.chat(GO).json()["choices"][0]["message"] for _ in range(count))
        return sorted(json.loads(reply["tool_calls"][0]["function"]["arguments"])["command"] for reply in replies)

    store(logs / "a.jsonl", run("old"), run("same"))
    with serving(logs) as server:
        assert commands(6) == ["old"] * 3 + ["same"] * 3
        store(logs / "a.jsonl", run("new"), run("same"), run("third"))
        server.http.post("/reload").raise_for_status()
        assert commands(3) == ["new", "same", "third"]
        (logs / "a.jsonl").unlink()
        assert server.http.post("/reload").json()["trajectories"] == 0
        assert server.chat(GO).headers["x-replay-outcome"] == "miss"
        assert server.http.get("/").status_code == 200


def test_a_recording_keeps_its_number_when_its_file_grows_moves_or_comes_back(logs):
    store(logs / "m.jsonl", attempt("m"))
    store(logs / "n.jsonl", attempt("n"))
    with Catalog.of(settings := Settings(paths=(logs,))) as catalog:
        store(logs / "a.jsonl", attempt("a"))
        store(logs / "n.jsonl", attempt("before n"), attempt("n", "and more"))
        (logs / "m.jsonl").write_text('{"format": "replay-service", "vers')
        assert synced(catalog, settings).unread == 1
        assert attempts_in(catalog) == {"n": 1, "a": 2, "before n": 3}
        assert synced(catalog, settings).read == 0
        (logs / "m.jsonl").unlink()
        store(logs / "z.jsonl", attempt("m"))
        assert (synced(catalog, settings).read, attempts_in(catalog)["m"]) == (1, 0)


def test_a_stated_number_never_goes_to_a_second_files_run(logs):
    def stating(name, number):
        store(logs / f"{name}.jsonl", with_fields(attempt(name), attempt=number))

    stating("m", 1)
    store(logs / "n.jsonl", attempt("n"))
    with Catalog.of(settings := Settings(paths=(logs,))) as catalog:
        stating("a", 1)
        stating("b", 0)
        synced(catalog, settings)
        assert attempts_in(catalog) == {"n": 0, "m": 1, "a": 2, "b": 3}
        assert all(run.is_attempt for run in catalog.recordings())
        stating("m", 7)
        stating("a", 1)
        synced(catalog, settings)
        assert attempts_in(catalog) == {"n": 0, "m": 7, "a": 2, "b": 3}


def test_a_copy_under_way_is_no_attempt_and_a_closed_folder_is_counted(logs, monkeypatch):
    for name in ("a.jsonl.5f3a9c1e.partial", ".a.jsonl.Xy12Zq", "a.jsonl.1aB2c3D4", "a.jsonl_.gstmp", "a.jsonl~"):
        store(logs / name, attempt(name))
    (logs / "team").mkdir()
    (logs / "dangling").symlink_to("nowhere")
    store(logs / "team/a.jsonl.20260101", attempt("rotated"))
    with Catalog.of(settings := Settings(paths=(logs,))) as catalog:
        assert (attempts_in(catalog), synced(catalog, settings).unread) == ({"rotated": 0}, 0)

        def scandir(path, real=os.scandir):  # root may open any folder
            if path.endswith("team"):
                raise PermissionError(errno.EACCES, "Permission denied")
            return real(path)

        with monkeypatch.context() as patches:
            patches.setattr(os, "scandir", scandir)
            sync = synced(catalog, settings)
        assert (sync.unread, sync.report.unread) == (1, [f"unreadable: {logs}/team: cannot be read: Permission denied"])


def test_a_watched_folder_may_start_empty_and_is_ready_with_its_first_log(logs):
    with serving(logs, watch=True) as server:
        assert (server.http.get("/readyz").status_code, server.http.get("/").status_code) == (503, 200)
        store(logs / "a.jsonl", attempt("a"))
        server.http.post("/reload").raise_for_status()
        assert (server.http.get("/readyz").status_code, text_of(server.chat(GO))) == (200, "a")


def test_a_log_is_read_again_when_its_trials_result_arrives_or_changes(logs):
    (logs / "trial/agent").mkdir(parents=True)
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "done"}]
    (logs / "trial/agent/log.json").write_text(json.dumps({"messages": messages}))
    with Catalog.of(settings := Settings(paths=(logs,))) as catalog:
        for reward in (0.5, 0.25):
            result = {"task_name": "named", "verifier_result": {"rewards": {"reward": reward}}}
            (logs / "trial/result.json").write_text(json.dumps(result))
            synced(catalog, settings)
            assert [(run.name, run.reward, run.attempt) for run in catalog.recordings()] == [("named", reward, 0)]


def test_a_kept_catalog_reads_only_what_changed_and_is_rebuilt_when_stale_or_damaged(logs):
    path = logs / "catalog.db"
    settings = Settings(paths=(logs,), catalog=path)
    store(logs / "b.jsonl", attempt("b"))
    assert restarted(settings) == ({"b": 0}, 1)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    store(logs / "a.jsonl", attempt("a"))
    assert restarted(settings) == ({"b": 0, "a": 1}, 1)
    assert restarted(settings) == ({"b": 0, "a": 1}, 0)
    assert restarted(settings := replace(settings, ignore=("x",))) == ({"b": 0, "a": 1}, 2)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM items")
    assert restarted(settings) == ({"b": 0, "a": 1}, 2)
    path.write_bytes(b"\xff" * 5000)
    assert restarted(settings) == ({"a": 0, "b": 1}, 2)


def test_a_catalog_never_replaces_another_file_nor_serves_two_services(logs):
    log = store(logs / "a.jsonl", attempt("a"))
    settings, before = Settings(paths=(logs,), catalog=logs / "catalog"), log.read_bytes()
    with pytest.raises(UserError, match="some other file"):
        restarted(replace(settings, catalog=log))
    assert log.read_bytes() == before
    with kept_catalog(settings.catalog, settings), pytest.raises(UserError, match="in use"):
        restarted(settings)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_next_start_completes_what_a_killed_one_began(logs, tmp_path, monkeypatch):
    for name in "abcd":
        store(logs / f"{name}.jsonl", attempt(name))
    settings, add = Settings(paths=(logs,), catalog=tmp_path / "catalog"), Catalog.add

    def add_and_die(catalog, source, trajectories):
        add(catalog, source, trajectories)
        if source.name == "c.jsonl":
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            monkeypatch.setattr(catalog_store, "_SAVE_SECONDS", -1)
            monkeypatch.setattr(Catalog, "add", add_and_die)
            restarted(settings)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert restarted(settings) == ({"a": 0, "b": 1, "c": 2, "d": 3}, 2)


def test_watching_follows_a_config_map_and_leaves_no_snapshot_open(logs, tmp_path, monkeypatch):
    def publish(version):
        (logs / f"..{version}").mkdir()
        store(logs / f"..{version}/runs.jsonl", attempt(version))
        (logs / "..next").symlink_to(f"..{version}")
        (logs / "..next").replace(logs / "..data")

    def is_open(catalog):
        return hasattr(catalog, "_close") and catalog._close.alive and catalog._path == path  # or it is being made

    monkeypatch.setattr("replay_service.server.reloading._WATCH_SECONDS", 0.01)
    publish("old")
    (logs / "runs.jsonl").symlink_to("..data/runs.jsonl")
    (logs / "half.jsonl").write_text('{"format": "replay-service", "vers')
    path = tmp_path / "catalog"
    gc.disable()  # the service hardly ever collects, and an open snapshot makes SQLite's log grow
    try:
        with serving(logs, watch=True, catalog=path) as server:
            assert text_of(server.chat(GO)) == "old"
            assert server.chat([user("Unknown")]).status_code == 404
            assert server.http.get("/?q=go").status_code == 200
            publish("new")
            wait_until(lambda: text_of(server.chat(GO)) == "new")
            wait_until(lambda: sum(type(o) is Catalog and is_open(o) for o in gc.get_objects()) == 1)
    finally:
        gc.enable()


def test_two_workers_under_load_gain_and_lose_logs_and_outlive_a_cleaned_folder(logs, tmp_path):
    tasks = [task(f"t{number}") for number in range(200)]
    for number in range(100):
        store(logs / f"{number}.jsonl", tasks[number])
    (temporary := tmp_path / "tmp").mkdir()
    done = threading.Event()

    def is_served(client, number):
        reply = Served(0, client).chat(history(tasks[number], 1))
        if reply.headers["x-replay-outcome"] == "miss":
            return False
        assert (text_of(reply), reply.headers["x-replay-outcome"]) == (f"t{number} step 1", "hit")
        return True

    def load(number):
        misses = 0
        while not done.wait(0.01):
            misses += not is_served(client, number := (number + 37) % 200)
        return misses

    arguments = ["serve", logs, "--workers=2"]
    with (
        running_service(arguments, {"TMPDIR": str(temporary)}) as service,
        httpx.Client(
            base_url=service.url, trust_env=False, verify=False, headers={"connection": "close"}, timeout=60
        ) as client,
        ThreadPoolExecutor(3) as threads,
    ):
        loads = [threads.submit(load, start) for start in range(3)]
        try:
            for number in range(100):
                store(logs / f"{number + 100}.jsonl", tasks[number + 100])
                (logs / f"{number}.jsonl").unlink()
                if number == 49:
                    client.post("/reload").raise_for_status()
                    assert all(is_served(client, new) for new in range(100, 150))
                    shutil.rmtree(next(temporary.iterdir()))
            service.process.send_signal(signal.SIGHUP)
            wait_until(lambda: len(list(service.logged("read", "reloaded"))) == 2, 60)
        finally:
            done.set()
        misses = sum(each.result() for each in loads)
        assert [is_served(client, number) for number in range(200)] == [False] * 100 + [True] * 100
        assert Served(0, client).metric("replay_misses_total") == misses + 100

        shutil.rmtree(next(temporary.iterdir()))
        pid = service.process.pid
        for worker in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            os.kill(int(worker), signal.SIGKILL)
        assert is_served(client, 199)
    assert list(temporary.iterdir()) == []


def test_calls_that_need_a_deal_get_503_while_its_server_is_away(serve, tmp_path):
    server = serve(attempt("a"), attempt("b"), task("alone"), deals=f"unix://:hunter2secret@{tmp_path}/nothing")
    refused, readiness = server.chat(GO), server.http.get("/readyz")
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "deals_unreachable")
    assert (readiness.status_code, "--deals" in readiness.text, "hunter2" in readiness.text) == (503, True, False)
    assert text_of(server.chat(history(task("alone"), 0), headers={"x-session-id": "s"})) == "alone step 0"
    assert text_of(server.chat(GO, "/instances/t/attempts/1/v1/chat/completions")) == "b"
    assert server.metric("replay_deal_failures_total") == 1


def test_routers_token_counts_and_the_search_of_later_attempts(serve):
    server = serve(attempt("a"), trajectory(user("Go further"), turn("b"), instance_id="t"), api_key="k" * 20)
    assert server.http.get("/health").status_code == 200
    server.http.headers["x-api-key"] = "k" * 20
    counted = server.http.post("/v1/responses/input_tokens", json={"model": "m", "input": "Go"})
    assert counted.json() == {"object": "response.input_tokens", "input_tokens": 100}
    assert "Go further" in server.http.get("/?q=further").text
