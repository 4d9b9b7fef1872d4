"""Rows as data sets are published: in Parquet, and as one long JSON array."""

import gzip
import json
import tracemalloc

import pytest
from log_samples import ANSWER, PARSED, RAW, TASK, chat, pi_messages, pi_session, read, sharegpt_run, swe_agent, write
from msgspec.structs import replace

from replay_service.catalog.load import LoadReport, load
from replay_service.errors import UserError
from replay_service.files import arrays, records

TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]


def _runs(path):
    runs, report = read(path)
    assert report.warnings == []
    return [replace(run, source=None) for run in runs]


@pytest.mark.parametrize("as_text", [False, True], ids=["nested", "json in strings"])
@pytest.mark.parametrize(("field", "arguments"), [("messages", RAW), ("conversations", json.dumps(PARSED))])
def test_parquet_rows_with_nulls_load_as_their_json_does(tmp_path, field, arguments, as_text):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    said = chat() if field == "messages" else sharegpt_run()[field]
    rows = [
        {field: said, "instance_id": "a", "tools": TOOLS, "reward": 1.0, "system": "Be brief."},
        {field: [said[0], said[-1]], "instance_id": None, "tools": None, "reward": None, "system": None},
    ]
    texts = [{name: json.dumps(row[name]) for name in (field, "tools") if as_text and row[name]} for row in rows]
    table = arrow.Table.from_pylist([row | text for row, text in zip(rows, texts, strict=True)])
    parquet.write_table(table, tmp_path / "rows.parquet", compression="zstd", row_group_size=1)
    first, second = runs = _runs(tmp_path / "rows.parquet")
    assert runs == _runs(write(tmp_path / "rows.jsonl", rows))
    assert json.loads(first.turns[0].calls[0].arguments) == json.loads(arguments)
    assert (first.instance_id, first.reward, first.turns[0].tools[0]["name"]) == ("a", 1.0, "bash")
    assert (second.instance_id, second.turns[0].inputs[0].text, second.turns[0].text) == (None, TASK, ANSWER)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(records, "LONG_ARRAY_BYTES", 100)
    monkeypatch.setattr(arrays, "_PIECE_BYTES", 7)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "rows", [[sharegpt_run("é 🐛")] * 3, [chat(), chat("No.")], chat()], ids=["rows", "lists", "run"]
)
def test_a_long_array_loads_as_its_lines_do(tmp_path, small_pieces, rows, indent):
    text = json.dumps(rows, indent=indent, ensure_ascii=False)
    (tmp_path / "rows.json").write_text(text, encoding="utf-8-sig")
    (tmp_path / "rows.json.gz").write_bytes(gzip.compress(text.encode()))
    assert _runs(tmp_path / "rows.json") == _runs(tmp_path / "rows.json.gz") == _runs(write(tmp_path / "lines", rows))


@pytest.mark.parametrize(("old", "new", "line"), [("}]}\n]", "}]}\n", 4), ("}]},\n", "}]}\n", 3), ('"gpt"', "gpt", 2)])
def test_damage_in_a_long_array_names_its_line(tmp_path, small_pieces, old, new, line):
    row = json.dumps(sharegpt_run())
    (tmp_path / "rows.json").write_text(f"[\n{row},\n{row}\n]".replace(old, new))
    with pytest.raises(UserError, match=rf"rows.json:{line}: not valid JSON"):
        read(tmp_path / "rows.json")


@pytest.mark.parametrize("form", ["array", "lines"])
def test_a_file_of_rows_is_never_held_whole(tmp_path, monkeypatch, form):
    monkeypatch.setattr(records, "LONG_ARRAY_BYTES", 1 << 16)
    monkeypatch.setattr(arrays, "_PIECE_BYTES", 1 << 16)
    rows = [json.dumps({"messages": chat("x" * 50_000)})] * 80
    (path := tmp_path / "rows.json").write_text(f"[{','.join(rows)}]" if form == "array" else "\n".join(rows))
    tracemalloc.start()
    try:
        count = sum(1 for _ in load([path], LoadReport()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (count, peak < path.stat().st_size / 3) == (80, True)


def test_a_packed_swe_agent_log_is_named_without_its_suffixes(tmp_path):
    (tmp_path / "fix-1.traj.zst").write_text(json.dumps(swe_agent(chat())))
    assert _runs(tmp_path)[0].instance_id == "fix-1"


def test_a_time_in_another_unit_gives_no_duration(tmp_path):
    entries = [{**entry, "timestamp": "2026-01-01T00:00:03Z"} for entry in pi_session(pi_messages(at=1_767_225_600))]
    assert _runs(write(tmp_path / "log.jsonl", entries))[0].turns[0].timing.duration is None
