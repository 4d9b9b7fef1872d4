"""Files that a release stored open whole in every later release."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from public_surface import listening, post, rows, run, upstream
from released_tools import losses, read

RECORDINGS = ["imported", "recorded"]


def served(client, call, stream):
    reply = post(client, {**call, "body": {**call["body"], "stream": stream}})
    heads = (reply.headers.get(f"x-replay-{name}") for name in ("outcome", "instance", "turn"))
    return reply, [reply.status_code, *heads], hashlib.sha256(reply.content).hexdigest()


def shown(printed, name, tasks):
    with ThreadPoolExecutor() as threads:
        found = threads.map(lambda task: printed("inspect", f"{name}.jsonl", "--show", task), tasks)
        return dict(zip(tasks, found, strict=True))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_opens_whole(stored, printed, name):
    expected = read(stored / f"expected/{name}.json")
    found = {"inspect": printed("inspect", f"{name}.jsonl"), "show": shown(printed, name, expected["show"])}
    assert losses(expected, found) == []


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_is_served_byte_for_byte(stored, name):
    with listening("serve", stored / f"{name}.jsonl") as client:
        for number, call in enumerate(rows(stored / f"expected/{name}-replies.jsonl"), 1):
            for stream, sha256 in zip((False, True), call["sha256"], strict=True):
                reply, *found = served(client, call, stream)
                assert found == [call["head"], sha256], f"line {number}, {call['text']!r}, is now:\n{reply.text}"


def test_the_recorder_goes_on_in_its_file_and_loses_nothing(copy):
    file, later = copy / "recorded.jsonl", rows(copy / "expected/recorded-later-calls.jsonl")
    with file.open("ab") as torn:
        torn.write(b'{"id":"')
    with (
        upstream(call["response"] for call in later) as url,
        listening("record", "--upstream", url, "-o", file) as client,
    ):
        assert [post(client, call).text for call in later] == [call["response"]["body"] for call in later]

    before = read(copy / "expected/recorded.json")["show"]
    (task,) = {call["task"] for call in later}
    now = json.loads(run("inspect", file.name, "--show", task, "--json", cwd=copy))
    added = [trajectory["turns"].pop()["parts"] for trajectory in now]
    assert losses(before[task], now) == []
    assert added == [[{"type": "text", "text": call["text"]}] for call in later]
    with listening("serve", file) as client:
        for call in rows(copy / "expected/recorded-replies.jsonl"):
            _, head, sha256 = served(client, call, stream=False)
            if call["head"][2] != task:  # a recording's ids change as it grows
                assert (head, sha256) == (call["head"], call["sha256"][0])
        for call in later:  # `serve` knows only its own ids, so a chained call is sent with its whole history
            assert call["text"] in post(client, {**call, "body": call.get("whole_body", call["body"])}).text


@pytest.mark.parametrize("name", ["journal", "sweep-finished", "sweep-interrupted", "job-interrupted"])
def test_a_report_has_the_same_figures(stored, printed, name):
    saved = stored / ("expected/journal.json" if name == "journal" else f"{name}/results.json")
    assert losses(read(saved), printed("report", name)) == []


def test_a_finished_sweep_has_nothing_to_resume(copy):
    folder = copy / "sweep-finished"
    report, trials = read(folder / "results.json"), files_in(folder / "levels")
    run("sweep", "--resume", folder)
    assert files_in(folder / "levels") == trials
    assert losses(report, read(folder / "results.json")) == []


@pytest.mark.parametrize("name", ["sweep-interrupted", "job-interrupted"])
def test_an_interrupted_sweep_resumes_to_its_end(copy, name):
    folder = copy / name
    before, files = read(folder / "results.json"), files_in(folder / "levels")
    run("sweep", "--resume", folder)
    after = read(folder / "results.json")
    assert (before["complete"], after["complete"]) == (False, True)
    assert files.items() <= files_in(folder / "levels").items()
    assert losses(read(copy / "expected/resumed.json")[name], after["levels"]) == []
    trials = {(trial["concurrency"], trial["number"]): trial for trial in after["trials"]}
    assert losses(before["trials"], [trials[trial["concurrency"], trial["number"]] for trial in before["trials"]]) == []


def test_a_rescore_gives_the_same_scores(stored, rescored):
    assert losses(read(stored / "rescore/summary.json"), read(rescored / "summary.json")) == []
    assert losses(rows(stored / "rescore/scores.jsonl"), rows(rescored / "scores.jsonl")) == []
