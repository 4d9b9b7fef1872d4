"""What `--redact` and the removal of keys leave of a recording, and that it still replays."""

import base64
import json
import re

import pytest
from msgspec.structs import replace
from support import history, result, serving, store, text_of, trajectory, turn, user
from typer.testing import CliRunner
from upstreams import Answer, answer_with, call, mock_upstream

from replay_service.cli import app
from replay_service.dialects import DIALECTS
from replay_service.files import recording
from replay_service.files.records import quietly
from replay_service.recorder.redactor import Redactor, TextSlot
from replay_service.secrets import Secrets
from replay_service.settings import Settings
from replay_service.trajectory import Message

SECRET = "zebra quokka 4711"  # several tokens
TOKEN = "ghp_" + "x9" * 18
REPLY = turn(f"It is {SECRET}, yes", "call_1", command=f'echo "é\n{SECRET}"')
RUN = trajectory(user(f"Log in as\n{SECRET}"), REPLY, result("call_1", f"12:00:01 got {SECRET}{SECRET}!"), turn("done"))


def holds_a_piece(path):
    return any(word in path.read_text() for word in ("zebra", "quokka", " 4711"))


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_a_match_across_tokens_is_removed_and_the_request_matches_without_the_pattern(tmp_path, dialect):
    path, prompt = tmp_path / "a.jsonl", f"Use {SECRET} now"
    reply = answer_with(REPLY, stream=True, dialect=dialect)
    assert not any(SECRET.encode() in chunk for chunk in reply.chunks[:4])
    with (
        mock_upstream(lambda seen: reply) as upstream,
        serving(upstream=upstream.url, output=path, redact=(SECRET, "user|assistant")) as server,
    ):
        assert "quokka" in call(server, dialect.name, prompt, stream=True).text
    assert SECRET in upstream.seen[0].body.decode() and not holds_a_piece(path)
    (recorded,) = next(recording.read(quietly(path))).turns
    assert recorded.wire and json.loads(recorded.calls[0].arguments) == {"command": 'echo "é\n[redacted]"'}
    with serving(path, strict=True) as server:
        assert "It is [redacted], yes" in call(server, dialect.name, prompt).raise_for_status().text
        assert call(server, dialect.name, "Use another secret now").is_success  # nothing of the old one is kept
        for changed in (prompt.replace("Use", "Lose"), prompt.replace("now", "later"), f"{prompt} and then"):
            assert call(server, dialect.name, changed).is_error


@pytest.mark.parametrize("command", ["record", "import"])
def test_a_reply_matches_in_the_history_redacted_or_not(tmp_path, command):
    path, source = tmp_path / "a.json", store(tmp_path / "source.jsonl", RUN)
    if command == "import":
        CliRunner().invoke(app, ["import", str(source), "-o", str(path), "--readable", "--redact", r"zebra \w+ \d+"])
    else:
        with serving(source) as model, serving(upstream=model.url, output=path, redact=(r"zebra \w+ \d+",)) as server:
            server.chat(history(RUN, 0), stream=True), server.chat(history(RUN, 1))
    assert not holds_a_piece(path)
    prompt, _, output = history(RUN, 1)
    served = next(recording.read(quietly(path))).turns[0].as_message()
    later = result("call_1", output.text.replace("12:00:01", "13:59:59"))
    with serving(path, strict=True) as server:
        for request in (history(RUN, 1), [prompt, served, output]):
            assert text_of(server.chat(request)) == "done"
        refused = server.chat([prompt, served, later])
        assert refused.is_error and "13:59:59" in refused.text
    with serving(path, strict=True, fresh=("dates",)) as server:
        assert text_of(server.chat([prompt, served, later])) == "done"


def test_a_pattern_sees_the_whole_text_and_leaves_json_and_marks_whole():
    def redacted(pattern, pieces, **slot):
        return list(Redactor(Secrets.of(Settings(redact=(pattern,)))).pieces(pieces, TextSlot(**slot)))

    assert redacted(r"\b\d{3}\b", ["123", "4 5", "6", "7."]) == ["123", "4 [redacted]", "", "."]
    assert redacted(r"key=\S+", ['{"a":"\\ud83d\\ude00key=\\u00e9","b":1}'], is_json=True) == [
        '{"a":"\\ud83d\\ude00[redacted]","b":1}'
    ]
    assert redacted("red|x*", ["[redacted] red"]) == ["[redacted] [redacted]"]
    call_item = {"id": "ann", "input": {"id": "ann"}}
    assert Redactor(Secrets.of(Settings(redact=("ann",)))).value({"input": [call_item]}) == {
        "input": [{"id": "ann", "input": {"id": "[redacted]"}}]
    }


def test_a_wrong_pattern_is_not_quoted(tmp_path):
    source = store(tmp_path / "a.jsonl", RUN)
    error = CliRunner().invoke(app, ["import", str(source), "-o", str(tmp_path / "b"), "--redact", "zebra("]).exception
    assert "no regular expression" in str(error) and "zebra" not in str(error) and not (tmp_path / "b").exists()


@pytest.mark.parametrize("command", ["record", "import"])
@pytest.mark.parametrize("keep", [False, True])
def test_a_key_is_left_out_unless_kept_and_the_run_replays(tmp_path, command, keep):
    run = trajectory(user(f"env {TOKEN}"), turn("", "c", command=TOKEN), result("c", f"T={TOKEN}"), turn("ok"))
    source, path = store(tmp_path / "a.jsonl", run), tmp_path / "b.jsonl"
    if command == "import":
        output = CliRunner().invoke(app, ["import", str(source), "-o", str(path), *["--keep-keys"] * keep]).output
        assert ("a GitHub token in a tool's output at turn 1" in output) != keep and TOKEN[:8] not in output
    else:
        with serving(source) as model, serving(upstream=model.url, output=path, keep_keys=keep) as server:
            server.chat(history(run, 0), stream=True), server.chat(history(run, 1))
    assert ("x9x9" in path.read_text()) == keep and '"removed"' not in path.read_text()
    other = store(tmp_path / "c.jsonl", trajectory(user("Say [redacted]"), turn("no")))
    with serving(path, other, strict=True) as server:
        assert text_of(server.chat(history(run, 1))) == "ok"


def test_a_key_as_a_name_matches_and_hides_no_change(tmp_path):
    path, reply = tmp_path / "a.jsonl", answer_with(turn("ok"))
    fields = {TOKEN: 1, "extra": {TOKEN: 1, "a": 2}}
    with mock_upstream(lambda seen: reply) as upstream, serving(upstream=upstream.url, output=path) as server:
        server.chat([user("Go")], **fields)
    changes = {}, {TOKEN: 2}, {"added": 1}, {"extra": {TOKEN: 2, "a": 2}}, {"extra": {TOKEN: 1, "a": 2, "added": 1}}
    with serving(path) as server:
        drifts = [server.chat([user("Go")], **fields | change).headers.get("x-replay-drift") for change in changes]
    assert drifts == [None, *["options"] * 4]


def test_a_key_in_or_beside_a_patterns_match_is_removed():
    redactor = Redactor(Secrets.of(Settings(redact=(r"T=\S+", "ann"))))
    assert redactor.value(f"T={TOKEN} ann {TOKEN}") == "[redacted] [redacted] [redacted]"


def test_a_binary_reply_loses_its_key(tmp_path):
    path, reply = tmp_path / "a.jsonl", Answer([b"\xff\0" + TOKEN.encode() + b"\xfe"], 200, {"content-type": "a/b"})
    with mock_upstream(lambda seen: reply) as upstream, serving(upstream=upstream.url, output=path) as server:
        server.http.post("/v1/audio/speech", json={})
    assert base64.b64decode(next(recording.read(quietly(path))).turns[0].wire.base64) == b"\xff\0[redacted]\xfe"


def test_inspect_names_a_key_and_never_prints_it(tmp_path):
    harmless = "task-" + "a1" * 20 + " sk-learn-is-a-library-for-many-things"
    run = trajectory(Message("system", harmless), user("env"), turn("", "c"), result("c", f"T={TOKEN}"), turn("ok"))
    source = str(store(tmp_path / "a.jsonl", replace(run, instance_id="t")))
    for words in ([], ["--show", "t"], ["--show", "t", "--json"]):
        output = CliRunner().invoke(app, ["inspect", source, *words]).output
        assert "a GitHub token in a tool's output" in output and TOKEN[:8] not in output and "OpenAI" not in output


def test_the_viewer_hides_the_keys_of_a_recording_that_is_served_as_it_is(tmp_path):
    path, reply = tmp_path / "a.jsonl", answer_with(turn(f"It is {TOKEN}", "c", command=TOKEN), stream=True)
    with (
        mock_upstream(lambda seen: reply) as upstream,
        serving(upstream=upstream.url, output=path, keep_keys=True) as server,
    ):
        server.chat([user(TOKEN)], f"/instances/{'n ' * 90}{TOKEN}/v1/chat/completions", model=f"{'m ' * 15}{TOKEN}")
    with serving(path) as server:
        assert TOKEN in text_of(served := server.chat([user(TOKEN)])) and "x9" not in str(served.headers)
        status = server.http.get("/").text
        query = re.search(r"recording\?(id=[\w-]+)", status)[1]
        for page in (status, *(server.http.get(f"/{name}?{query}").text for name in ("recording", "recording-text"))):
            assert "[redacted]" in page and "x9" not in page
