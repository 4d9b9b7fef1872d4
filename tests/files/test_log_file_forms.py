"""Every format, however the file was saved or damaged."""

import codecs
import gzip
import json
import re
import sys
from pathlib import Path

import pytest
import zstandard
from log_samples import ANSWER, PARSED, TASK, atif_run, chat, jsonl, mini, read, samples, trace, write
from msgspec.structs import replace

from replay_service.catalog.recognition import READERS
from replay_service.errors import UserError
from replay_service.files import recording
from replay_service.files.records import LogFile

SAMPLES = list(samples())
FORMS = {
    "plain": lambda records: jsonl(records).encode(),
    "bom": lambda records: codecs.BOM_UTF8 + jsonl(records).encode(),
    "crlf": lambda records: jsonl(records).replace("\n", "\r\n").encode(),
    "utf-16": lambda records: jsonl(records).replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be-without-bom": lambda records: jsonl(records).encode("utf-16-be"),
    "gzip": lambda records: gzip.compress(jsonl(records).encode()),
    "gzip-of-utf-16": lambda records: gzip.compress(jsonl(records).encode("utf-16")),
    "zstd-in-frames": lambda records: b"".join(zstandard.compress(jsonl([record]).encode()) for record in records),
    "blank-lines": lambda records: ("\n \n" + jsonl(records).replace("\n", "\n\n")).encode(),
    "no-last-newline": lambda records: jsonl(records).rstrip().encode(),
    "array": lambda records: json.dumps(records).encode(),
    "indented-array": lambda records: json.dumps(records, indent=2).encode(),
    "indented-values": lambda records: "\n".join(json.dumps(record, indent=2) for record in records).encode(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sample", SAMPLES)
def test_every_form_gives_the_same_run(tmp_path, sample, form):
    answer = "one\u2028two\x85three 🙂"
    format_name, records = samples(answer)[sample]
    for name in ("log", "log.txt"):
        (tmp_path / name).write_bytes(FORMS[form](records))
        (run,), report = read(tmp_path / name)
        first, last = run.turns
        assert (first.text, first.finish_reason, last.text) == ("Building.", "tool_calls", answer)
        assert [(call.id, call.name, json.loads(call.arguments)) for call in first.calls] == [("c1", "bash", PARSED)]
        assert (dict(report.read), report.skipped, report.warnings) == ({format_name: 1}, [], [])


@pytest.mark.parametrize("sample", [sample for sample in SAMPLES if sample != "benchmaker"])
def test_the_history_is_the_one_that_the_agent_sent(run_of, sample):
    run = run_of(samples()[sample][1])
    _, (_, request) = run.requests()
    assert [(message.role, message.text, message.call_id) for message in request] == [
        ("user", TASK, None),
        ("assistant", "Building.", None),
        ("tool", "no rule", "c1"),
    ]
    assert run.linear


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_lone_surrogate_survives_loading_and_import(tmp_path, sample):
    (tmp_path / "log").write_text(json.dumps(samples("cut \ud83d")[sample][1]))
    runs, _ = read(tmp_path / "log")
    assert runs[0].turns[-1].text == "cut \ud83d"
    recording.write(tmp_path / "imported", runs)
    assert read(tmp_path / "imported")[0] == runs


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_torn_last_line_costs_that_line(tmp_path, sample):
    records = samples()[sample][1]
    path = tmp_path / "log"
    path.write_bytes(jsonl(records).encode() + '{"type": "note", "text": "é'.encode()[:-1])
    (run,), report = read(path)
    assert run.turns[-1].text == ANSWER
    assert report.warnings == [f"{path}:{len(records) + 1}: the last line is torn and was left out"]


def test_a_last_line_may_be_torn_at_any_byte(tmp_path):
    line = jsonl([{"messages": chat('{"é": [true]}'), "reward": -1.5e-9, "done": True}]).encode()
    for size in range(1, len(line) - 1):
        (tmp_path / "log").write_bytes(line + line[:size])
        runs, report = read(tmp_path / "log")
        assert (len(runs), len(report.warnings)) == (1, 1)


@pytest.mark.parametrize("sample", SAMPLES)
def test_damage_in_mid_file_names_its_line(tmp_path, sample):
    format_name, records = samples()[sample]
    path, damage = tmp_path / "log", '{"type": "mess\n'
    if any(reader.one_record_a_line for reader in READERS if reader.name == format_name):
        path.write_text(jsonl(records[:1]) + damage + jsonl(records[1:]), encoding="utf-8")
        (run,), report = read(tmp_path)
        assert run.turns[-1].text == ANSWER
        assert "log:2: the line is not valid JSON" in report.warnings[0]
    else:
        path.write_text(jsonl(records[:1]) + damage + jsonl(records), encoding="utf-8")
        with pytest.raises(UserError, match="log:2: not valid JSON"):
            read(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "log: the file is empty"),
        (b"just some notes\n", "log: not a log in a known format .*codex"),
        (b'{"name": "a package"}', "log: not a log in a known format"),
        (b'{"messages": [{"role": "user"\n{"messages": []}\n', "log:1: not valid JSON"),
        (b'{\n"messages": [\n{"role": "user" "content": "x"}]}', "log:3: not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "caf\xe9"}]}', "log:1: not UTF-8 text"),
        (jsonl(chat()).encode() + b'{"role": "user", "content": "x",}\n', "log:5: not valid JSON"),
        (b'{"prompt": "a", "completion": "b", "reward": "1"}', "log:1: .*a reward must be a number"),
        (b'{"turns": ' + b"[" * 100_000, "log:1: not valid JSON"),
        (gzip.compress(jsonl(chat()).encode())[:-12], "cannot be read"),
        (zstandard.compress(jsonl(chat()).encode())[:-12], "cannot be read: the compressed data ends early"),
        (b'{"key": "k", "turns": [{"content": 5}]}', r"log:1: .*turns\[0\].content"),
        (b'{"messages": [{"role": "user", "content": "x"}, {"content": "y"}]}', "log:1: .*'role' is missing"),
        (b'{"messages": [{"role": "human", "content": "x"}]}', "log:1: .*the role 'human'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_named_file_that_cannot_be_served_says_why(tmp_path, content, message):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "log")


@pytest.mark.parametrize(
    "record",
    [
        {"format": "replay-service", "version": 99},
        {"type": "session", "id": "s", "version": 4},
        atif_run(schema_version="ATIF-v2.0"),
        {**mini(chat()), "trajectory_format": "mini-swe-agent-2"},
        trace(chat(), version=2),
    ],
)
def test_a_newer_version_is_refused(runs_of, record):
    with pytest.raises(UserError, match=r"log.jsonl:1: .*newer than this release"):
        runs_of(record)


def test_a_value_of_the_wrong_type_fails_at_loading(runs_of):
    with pytest.raises(UserError, match=r"log.jsonl:1: cannot be read as atif: .*model"):
        runs_of({**atif_run(), "agent": {"name": "a", "model_name": ["m"]}})


def test_console_output_around_an_event_log_is_passed_over(tmp_path):
    lines = jsonl(samples()["pi-events"][1]).splitlines()
    noisy = ["starting", *lines[:4], "{ code: 'EPIPE' }", "[warn] slow", *lines[4:], "done"]
    (tmp_path / "pi.txt").write_text("\n".join(noisy), encoding="utf-8")
    (run,), report = read(tmp_path)
    clean = read(write(tmp_path / "clean.jsonl", samples()["pi-events"][1]))[0][0]
    assert replace(run, source=None) == replace(clean, source=None)
    assert report.warnings == []
    (tmp_path / "pi.txt").write_text("\n".join([*noisy[:-3], "slow" + noisy[-3], 'at {"a']), encoding="utf-8")
    assert read(tmp_path / "pi.txt")[0][0].turns == clean.turns
    assert "may hide a record" in read(tmp_path / "pi.txt")[1].warnings[0]


def test_the_examples_in_the_manual_load(tmp_path):
    docs = Path(__file__).parents[2] / "docs"
    manual = "".join((docs / page).read_text(encoding="utf-8") for page in ("formats.md", "file-format.md"))
    for number, example in enumerate(re.findall(r"```jsonl?\n(.*?)```", manual, re.DOTALL)):
        (tmp_path / str(number)).write_text(example, encoding="utf-8")
    assert [run.turns[-1].text for run in read(tmp_path)[0]] == ["Only a README.", "Hello.", "Hello."]


def test_parquet_rows_are_records_without_the_nulls_that_pad_them(tmp_path, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    arguments = [{"command": "ls"}, {"path": "é"}]
    replies = [{"role": "assistant", "tool_calls": [{"name": "tool", "arguments": given}]} for given in arguments]
    rows = [{"messages": [{"role": "user", "content": TASK}, reply]} for reply in replies]
    path = tmp_path / "rows.parquet"
    parquet.write_table(arrow.Table.from_pylist(rows), path)
    assert [json.loads(run.turns[0].calls[0].arguments) for run in read(path)[0]] == arguments
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"rows.parquet: cannot be read"):
        read(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"replay-service\[parquet\]"):
        read(tmp_path)


def test_a_spliced_line_gives_up_its_whole_records_and_no_part_of_one(tmp_path):
    (tmp_path / "log").write_text('{"cut": "o{"n": 1}\n{"n": 2}{"n": 3}\n{"cut": {"n": 0}\n{"n": 4}\n')
    warnings = []
    records = LogFile(tmp_path / "log", warnings.append, one_record_a_line=True).records()
    assert ([record["n"] for record in records], len(warnings)) == ([1, 2, 3, 4], 2)
