"""No secret is in anything that a sweep, a report or a rescore writes or prints."""

import asyncio
import json
import os
import re
import shlex
import sys

import pytest
from support import trajectory, turn, user
from sweeping import AGENT, Workplace, cli

from replay_service.agents.common.harness import end_of_file
from replay_service.errors import UserError
from replay_service.process.guarded import Launcher
from replay_service.process.service import serve_command
from replay_service.secrets import Secrets
from replay_service.settings import Settings

SHAPED, OURS, NAMED = "ghp_" + "A1b2" * 9, "plain-w0rds-of-the-shell", "open sesame 42"
ALL = f"{SHAPED} {OURS} {NAMED}"


def leaks(folder, *texts):
    files = {path: path.read_text() for path in folder.rglob("*") if path.is_file()}
    places = {**files, **dict(enumerate(texts))}
    return [(place, secret) for place, text in places.items() for secret in (SHAPED, OURS, "sesame") if secret in text]


def test_a_sweep_holds_no_secret_and_its_resume_asks_for_them_again(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DEPLOY_TOKEN", OURS)
    runs = [trajectory(user(f"# Task: {name}\nLog in with {ALL}"), turn("done"), reward=1.0) for name in "ab"]
    place = Workplace(tmp_path, *runs, plan={"b": "silent"})
    script = f'echo {ALL} $OPENAI_API_KEY; cat "$REPLAY_PROMPT_FILE" >> prompts; exec {shlex.join(AGENT)}'
    command, verify = ["sh", "-c", script], f"--verify=sh -c 'echo No such file: {ALL}; exit 1'"
    options = [f"--redact={NAMED}", verify, f"--ignore={SHAPED}"]
    _, output = place.sweep(*options, "--strict", command=command)
    assert ALL in (tmp_path / "prompts").read_text()
    assert place.report()["trials"][0]["verifier_error"] == "No such file: [redacted] [redacted] [redacted]"
    assert {path.read_text() for path in place.out.rglob("agent.log")} == {" ".join(["[redacted]"] * 4) + "\n"}

    place.plan({})
    for lacking, given in [
        ("--redact", ["--redact=other", *options[1:], "--", *command]),
        ("`-- COMMAND`", options),
        ("--verify", [*options[::2], "--", *command]),
        ("--ignore", [*options[:2], "--", *command]),
    ]:
        with pytest.raises(UserError, match=f"{lacking} was not saved"):
            cli("sweep", "--resume", place.out, *given)
    output += cli("sweep", "--resume", place.out, *options, "--", *command)[1]
    first, second = place.report()["trials"]
    assert (first["status"], first["misses"], second["reruns"][0]["status"]) == ("failed", 0, "failed")

    (tmp_path / "leaky.py").write_text(f"def score(trial):\n    raise ValueError('{SHAPED} {OURS}')\n")
    monkeypatch.setattr(sys, "path", [*sys.path])
    output += place.run("rescore", "out", "--scorer=leaky.py:score", "-o", "scores")[1]
    assert "ValueError: [redacted] [redacted]" in (tmp_path / "scores/scores.jsonl").read_text()
    assert leaks(place.out, output, *capsys.readouterr()) + leaks(tmp_path / "scores") == []

    # An earlier release saved such text as it came.
    path = next(place.out.rglob("trial.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"error": f"{SHAPED} {OURS}", "status": "errored"}))
    for arguments in ["report", "out"], ["compare", "recordings.jsonl", "out"]:
        printed = place.run(*arguments, "--json")[1]
        assert ("[redacted] [redacted]" in printed, SHAPED in printed, OURS in printed) == (True, False, False)


def test_a_harness_log_and_errors_hold_no_secret(tmp_path, capsys):
    place = Workplace(tmp_path, trajectory(user("# Task: a"), turn("done")))
    result = json.dumps({"task_name": "a", "exception_info": {"exception_type": f"Refused {ALL}"}})
    (tmp_path / "harness.sh").write_text(f"echo {ALL}; cd $REPLAY_JOB_DIR; mkdir t; echo '{result}' > t/result.json")
    _, output = place.sweep("--job", "--redact=open\\ sesame \\d+", command=["sh", "harness.sh"])
    assert f"Refused [redacted] {OURS} [redacted]" in output
    found = {place for place, secret in leaks(place.out, output, *capsys.readouterr()) if secret != OURS}
    assert [path.name for path in found] == ["result.json"]  # the harness's own file
    with place.sweeping(f"missing-{NAMED}", f"--redact={NAMED}", "-o", "other") as process:
        assert process.wait(20) == 1
    assert "missing-[redacted]" in (tmp_path / "output.txt").read_text()


def test_a_secret_that_is_printed_in_pieces_is_removed_and_other_bytes_are_kept(tmp_path):
    secrets = Secrets.of(Settings(redact=("top\nsecret",)))
    script = rf"printf '\377 top\n'; printf 'secret {SHAPED[:9]}'; printf '{SHAPED[9:]}'"

    async def run():
        async with Launcher(tmp_path, None, 1, secrets=secrets).run(["sh", "-c", script], os.environ, tmp_path / "log"):
            return (tmp_path / "log").read_bytes()

    assert asyncio.run(run()) == b"\xff [redacted] [redacted]"
    assert [path.name for path in tmp_path.iterdir()] == ["log"]


def test_the_end_of_a_file_has_no_half_of_a_key(tmp_path):
    (tmp_path / "log").write_text(f"{SHAPED} {'x' * 1970}")
    assert end_of_file(tmp_path / "log").split() == ["x" * 1970]


def test_the_service_gets_its_patterns_unchanged_in_meaning_and_not_on_its_command_line():
    patterns = {"a b": "a b", r"a\ b": "a b", "a\\\\ b": "a\\ b", "[ \t]c\n": "\tc\n"}
    arguments, variables = serve_command(Settings(redact=tuple(patterns), upstream="http://u:pw@h", api_key="k"))
    assert not [word for word in arguments if word.startswith(("--redact", "--upstream", "--api-key"))]
    words = variables["REPLAY_REDACT"].split()
    assert all(re.fullmatch(word, text) for word, text in zip(words, patterns.values(), strict=True))
    with pytest.raises(UserError, match="verbose"):
        serve_command(Settings(redact=("(?x) a b",)))
