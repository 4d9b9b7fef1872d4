"""`--redact`, and the report of keys that it did not take out."""

import json

import pytest
from support import history, result, serving, store, text_of, trajectory, turn, user
from typer.testing import CliRunner
from upstreams import answer_with, call, mock_upstream

from replay_service.cli import app
from replay_service.dialects import DIALECTS
from replay_service.files import recording
from replay_service.files.records import quietly
from replay_service.recorder.redactor import Redactor, TextSlot, compiled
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
        for changed in (prompt.replace("4711", "4712"), prompt.replace("4711", "4711 twice")):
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
        for request in (history(RUN, 1), [prompt, served, output], [prompt, served, later]):
            assert text_of(server.chat(request)) == "done"


def test_a_pattern_sees_the_whole_text_and_leaves_json_and_marks_whole():
    def redacted(pattern, pieces, **slot):
        return list(Redactor(compiled([pattern])).pieces(pieces, TextSlot(**slot)))

    assert redacted(r"\b\d{3}\b", ["123", "4 5", "6", "7."]) == ["123", "4 [redacted]", "", "."]
    assert redacted(r"key=\S+", ['{"a":"\\ud83d\\ude00key=\\u00e9","b":1}'], is_json=True) == [
        '{"a":"\\ud83d\\ude00[redacted]","b":1}'
    ]
    assert redacted("red|x*", ["[redacted] red"]) == ["[redacted] [redacted]"]
    call_item = {"id": "ann", "input": {"id": "ann"}}
    assert Redactor(compiled(["ann"])).value({"input": [call_item]}) == {
        "input": [{"id": "ann", "input": {"id": "[redacted]"}}]
    }


def test_a_wrong_pattern_is_not_quoted(tmp_path):
    source = store(tmp_path / "a.jsonl", RUN)
    error = CliRunner().invoke(app, ["import", str(source), "-o", str(tmp_path / "b"), "--redact", "zebra("]).exception
    assert "no regular expression" in str(error) and "zebra" not in str(error) and not (tmp_path / "b").exists()


def test_keys_of_known_shapes_are_reported_and_not_printed(tmp_path, caplog):
    harmless = "task-" + "a1" * 20 + " sk-learn-is-a-library-for-many-things"
    run = trajectory(Message("system", harmless), user("env"), turn("", "c"), result("c", f"T={TOKEN}"), turn("ok"))
    source, copy = str(store(tmp_path / "a.jsonl", run)), str(tmp_path / "b.jsonl")
    with serving(tmp_path / "a.jsonl") as model, serving(upstream=model.url, output=tmp_path / "c.jsonl") as server:
        server.chat(history(run, 1))
    outputs = [CliRunner().invoke(app, words).output for words in (["inspect", source], ["import", source, "-o", copy])]
    for output in (caplog.text, *outputs):
        assert "a GitHub token in a tool's output" in output and TOKEN[:8] not in output and "OpenAI" not in output
    assert "GitHub" not in CliRunner().invoke(app, ["import", source, "-o", copy, "--redact", r"ghp_\w+"]).output
