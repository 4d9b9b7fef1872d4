"""Files that a release stored open whole in every later release."""

import hashlib
import json
import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from public_surface import post, rows, upstream
from released_tools import held, losses, promised, read, with_breaks
from support import serving
from sweeping import cli

from replay_service import create_app

RECORDINGS = held("imported.jsonl", "recorded.jsonl", "readable.json", "redacted.jsonl")


def replies_to(recording):
    return rows(recording.parent / f"expected/{recording.stem}-replies.jsonl")


def on_repeat(calls):
    """A recorded request that stands twice in the list gets its replies in order."""
    return "next" if isinstance(calls[0]["sha256"], str) else "last"


def check_reply(client, call):
    """One hash: this is the request as it was recorded, so nothing may differ. Two: plain, and then streamed."""
    as_recorded = isinstance(call["sha256"], str)
    if as_recorded:
        bodies, hashes = [call["body"]], [call["sha256"]]
    else:
        bodies, hashes = [{**call["body"], "stream": stream} for stream in (False, True)], call["sha256"]
    for body, sha256 in zip(bodies, hashes, strict=True):
        reply = post(client, {**call, "body": body})
        head = [reply.status_code, *(reply.headers.get(f"x-replay-{name}") for name in ("outcome", "instance", "turn"))]
        found = head[: len(call["head"])], hashlib.sha256(reply.content).hexdigest()
        assert found == (call["head"], sha256), f"{call['text']!r} is now:\n{reply.text}"
        if as_recorded and reply.is_success:
            assert reply.headers.get("x-replay-drift") is None, call["text"]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("release, name", RECORDINGS)
def test_a_recording_opens_whole(stored, printed, name):
    expected = read(stored / f"expected/{Path(name).stem}.json")
    assert losses(with_breaks(expected["inspect"]), printed("inspect", name)) == []
    for task, shown in expected["show"].items():
        assert losses(with_breaks(shown), printed("inspect", name, "--show", task)) == []


@pytest.mark.parametrize("release, name", RECORDINGS)
def test_a_recording_is_served_byte_for_byte(stored, name):
    calls = replies_to(stored / name)
    with TestClient(create_app(stored / name, on_repeat=on_repeat(calls))) as client:
        for call in calls:
            check_reply(client, call)


@pytest.mark.parametrize("release, name", [each for each in held("recorded.jsonl") if "f244950" in each.id])
def test_what_version_2_holds_is_compared_and_what_it_lacks_is_not(stored, name):
    calls = replies_to(stored / name)
    chat, responses = (
        next(call for call in calls if call["path"] == f"/v1/{api}") for api in ("chat/completions", "responses")
    )
    (tool,), (flat_tool, hosted), (system, prompt) = (
        chat["body"]["tools"],
        responses["body"]["tools"],
        chat["body"]["messages"],
    )

    def with_tool(**fields):
        return {"tools": [tool | {"function": tool["function"] | fields}]}

    with TestClient(create_app(stored / name)) as client:
        for call, change, drift in [
            (chat, {}, None),
            (chat, {"temperature": 0.9}, "options"),
            (chat, {"temperature": None}, "options"),
            (chat, {"top_p": 0.5}, "options"),
            (chat, {"tool_choice": "none"}, "options"),
            (chat, {"seed": 8}, "model"),
            (chat, with_tool(parameters={"type": "object", "required": ["command"]}), "tools"),
            (chat, with_tool(strict=True), "tools"),
            (responses, {}, None),
            (responses, {"tools": [flat_tool | {"strict": True}, hosted]}, "tools"),
            (chat, {"messages": [system, prompt | {"name": "ada"}]}, None),  # it kept no other fields of a message
        ]:
            headers = post(client, call | {"body": call["body"] | change}).headers
            assert (headers["x-replay-outcome"], headers.get("x-replay-drift")) == ("hit", drift), change


def test_the_recorder_goes_on_in_its_file_and_loses_nothing(copy):
    file, later = copy / "recorded.jsonl", rows(copy / "expected/recorded-later-calls.jsonl")
    with file.open("ab") as torn:
        torn.write(b'{"id":"')
    with (
        upstream(call["response"] for call in later) as url,
        serving(upstream=url, output=file) as recorder,
    ):
        assert [post(recorder.http, call).text for call in later] == [call["response"]["body"] for call in later]

    before = read(copy / "expected/recorded.json")["show"]
    (task,) = {call["task"] for call in later}
    with chdir(copy):
        now = json.loads(cli("inspect", file.name, "--show", task, "--json")[1])
    added = [trajectory["turns"].pop()["parts"] for trajectory in now]
    assert losses(with_breaks(before[task]), now) == []
    assert added == [[{"type": "text", "text": call["text"]}] for call in later]
    calls = replies_to(file)
    with TestClient(create_app(file, on_repeat=on_repeat(calls))) as client:
        for call in calls:
            if task not in call["head"]:  # a recording's ids change as it grows
                check_reply(client, call)
        for call in later:  # `serve` knows only its own ids, so a chained call is sent with its whole history
            assert call["text"] in post(client, {**call, "body": call.get("whole_body", call["body"])}).text


@pytest.mark.parametrize("release, name", held("programs/test_*.py"))
def test_a_users_test_passes_on_the_recording_that_it_made(copy, name):
    files = files_in(copy / "programs/recordings")
    with upstream([]) as url:
        environment = os.environ | {"UPSTREAM": url, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the others load slowly
        command = sys.executable, "-m", "pytest", "-p", "replay_service.pytest_plugin", "--replay-record", "none", name
        done = subprocess.run(command, cwd=copy, env=environment, capture_output=True, timeout=120)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    assert files_in(copy / "programs/recordings") == files


@pytest.mark.parametrize("release, name", held("journal", "*-finished", "*-interrupted"))
def test_a_report_has_the_same_figures(stored, printed, name):
    saved = stored / ("expected/journal.json" if name == "journal" else f"{name}/results.json")
    assert losses(promised("report", read(saved)), printed("report", name)) == []


@pytest.mark.parametrize("release, name", held("compare.json"))
def test_a_comparison_finds_the_same(stored, printed, name):
    now = printed("compare", "imported.jsonl", "sweep-finished")
    assert losses(promised("compare", read(stored / name)), now) == []


def test_a_finished_sweep_has_nothing_to_resume(copy):
    folder = copy / "sweep-finished"
    report, trials = read(folder / "results.json"), files_in(folder / "levels")
    assert cli("sweep", "--resume", folder)[0] == 0
    assert files_in(folder / "levels") == trials
    assert losses(promised("report", report), read(folder / "results.json")) == []


@pytest.mark.parametrize("release, name", held("*-interrupted"))
def test_an_interrupted_sweep_resumes_to_its_end(copy, name):
    folder = copy / name
    before, files = promised("report", read(folder / "results.json")), files_in(folder / "levels")
    assert cli("sweep", "--resume", folder)[0] == 0
    after = read(folder / "results.json")
    assert (before["complete"], after["complete"]) == (False, True)
    assert files.items() <= files_in(folder / "levels").items()
    assert losses(read(copy / "expected/resumed.json")[name], after["levels"]) == []
    trials = {(trial["concurrency"], trial["number"]): trial for trial in after["trials"]}
    assert losses(before["trials"], [trials[trial["concurrency"], trial["number"]] for trial in before["trials"]]) == []


def test_a_rescore_gives_the_same_scores(stored, rescored):
    assert losses(read(stored / "rescore/summary.json"), read(rescored / "summary.json")) == []
    assert losses(rows(stored / "rescore/scores.jsonl"), rows(rescored / "scores.jsonl")) == []
