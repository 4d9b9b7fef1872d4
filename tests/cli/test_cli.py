"""The commands, as a user types them."""

import json
import logging
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from support import DEMO, events_of, store, task, trajectory, turn, user

from replay_service.catalog.load import LoadReport, load
from replay_service.cli import main
from replay_service.secrets import Secrets
from replay_service.server import logs


@pytest.fixture
def run(monkeypatch, capfd):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["replay-service", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capfd.readouterr()

    return command


def in_process_of_its_own(*arguments):
    command = [sys.executable, "-m", "replay_service", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_with_no_path_the_demo_is_served_and_the_printed_curl_works(tmp_path):
    command = [sys.executable, "-m", "replay_service", "serve", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            banner = [server.stdout.readline() for _ in range(8)]
            reply = subprocess.run(shlex.split(banner[-1]), capture_output=True, timeout=20).stdout
        finally:
            server.terminate()
    assert re.search(r"OPENAI_BASE_URL=http://127.0.0.1:\d+/v1", "".join(banner))
    text = "".join(event["choices"][0]["delta"].get("content", "") for event in events_of(reply))
    assert text == next(load([DEMO], LoadReport())).turns[0].text


def test_a_damaged_file_stops_the_start_with_file_line_and_cause(tmp_path):
    path = store(tmp_path / "s.jsonl", task("a"), task("b"))
    path.write_bytes(path.read_bytes().replace(b'"turns":', b'"turns"', 1))
    ended = in_process_of_its_own("serve", path, "--port", "0")
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1)
    assert ended.stderr.startswith(f"error: {path}:2: not valid JSON")


def test_a_port_in_use_is_a_clear_error(serve):
    ended = in_process_of_its_own("serve", "--port", serve(task("a")).port)
    assert (ended.returncode, "cannot listen on" in ended.stderr, "Traceback" in ended.stderr) == (1, True, False)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--on-miss", "forward"], "needs --upstream"),
        (["--upstream", "http://127.0.0.1:1"], "need --on-miss forward"),
        (["--fault", "418=0.1"], "KIND=RATE"),
        (["--fault", "500=nan"], "KIND=RATE"),
        (["--fault", "500=0.6", "--fault", "cut=0.6"], "more than 1"),
        (["--inter-token-time", "-1"], "--inter-token-time"),
        (["--speed", "inf"], "finite"),
    ],
)
def test_bad_options_name_their_cause(run, arguments, said):
    status, _, errors = run("serve", *arguments)
    assert status != 0
    assert said in errors


def test_import_is_lossless_and_says_what_it_skipped(run, tmp_path):
    (logs_folder := tmp_path / "logs").mkdir()
    store(logs_folder / "a.jsonl", task("a"), task("a", tag="2"))
    (logs_folder / "notes.txt").write_text("hello")
    status, printed, _ = run("import", logs_folder, "-o", tmp_path / "out.jsonl")
    assert (status, "Wrote 2 trajectories" in printed, "notes.txt" in printed) == (0, True, True)
    assert list(load([tmp_path / "out.jsonl"], LoadReport())) == list(load([logs_folder], LoadReport()))


def test_a_failed_import_leaves_the_old_output(run, tmp_path):
    good, bad, output = store(tmp_path / "good.jsonl", task("a")), tmp_path / "bad.jsonl", tmp_path / "out.jsonl"
    bad.write_text('{"what": 1}\n')
    output.write_text("old")
    assert run("import", good, bad, "-o", output, "--force")[0] == 1
    assert "among the sources" in run("import", good, "-o", good, "--force")[2]
    assert (output.read_text(), len(list(tmp_path.iterdir()))) == ("old", 3)


def test_inspect_reports_each_problem_and_strict_passes_what_will_replay(run, tmp_path):
    unnamed = trajectory(user("no id"), turn("x", usage=None, rebuilt=True))
    path = store(tmp_path / "s.jsonl", task("a"), task("b"), task("b"), unnamed)
    rows = json.loads(run("inspect", path, "--json")[1])
    fields = ("instance_id", "turns", "tool_calls", "completion_tokens", "linear", "notes")
    assert [tuple(row[field] for field in fields) for row in rows] == [
        ("a", 3, 2, 30, True, []),
        *[("b", 3, 2, 30, True, ["duplicate id"])] * 2,
        (None, 1, 0, None, True, ["missing id", "missing usage", "rebuilt turns"]),
    ]
    assert not any(row["blocking"] or "problems" in row for row in rows)
    assert run("inspect", path, "--strict")[0] == 0
    twins = store(tmp_path / "t.jsonl", *(trajectory(user("Go."), turn(name), instance_id=name) for name in "ab"))
    assert [row["blocking"] for row in json.loads(run("inspect", twins, "--json")[1])] == [["shared text"]] * 2
    assert [run("inspect", twins, *more)[0] for more in ([], ["--strict"], ["--strict", "--task", "a"])] == [0, 1, 0]


def test_inspect_strict_fails_on_a_warning_or_a_skipped_log_but_not_on_other_files(run, tmp_path):
    whole = store(tmp_path / "a.jsonl", task("a")).read_text()
    (tmp_path / "result.json").write_text('{"n_trials": 1}')
    status, _, errors = run("inspect", tmp_path, "--strict")
    assert (status, errors[:12]) == (0, "1 other file")
    for content, said in ((whole + '{"id', "warning: "), (whole + "{\n" + whole, "Skipped 1, damaged: ")):
        (tmp_path / "b.jsonl").write_text(content)
        status, _, errors = run("inspect", tmp_path, "--strict", "--skip-damaged")
        assert (status, errors.startswith(f"{said}{tmp_path}/b.jsonl:")) == (1, True)


def test_inspect_prints_users_text_as_text(run, tmp_path):
    path = store(tmp_path / "s.jsonl", trajectory(user("\x1b[2J"), turn("hi \ud800", "c"), instance_id="[bold]x\x1b"))
    assert "[bold]x\\x1b" in run("inspect", path)[1]
    shown = run("inspect", path, "--show", "[bold]x\x1b")[1]
    assert '[user] \\x1b[2J\n[assistant] hi \\ud800\n[call c] bash {"command": "ls"}' in shown


def test_a_text_log_line_stays_one_line(capfd, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    logs.configure("text", Secrets())
    logging.getLogger("replay_service").warning("miss", extra={"fields": {"instance": "a\nb", "turn": 1, "run": None}})
    assert capfd.readouterr().err.endswith(' WARNING miss instance="a\\nb" turn=1\n')
