"""Whatever happens to a log, loading gives trajectories that can be served and stored, or a UserError."""

import json
import tempfile
from pathlib import Path

from hypothesis import given, seed, settings
from hypothesis import strategies as st
from log_samples import claude, jsonl, qwen_lines, read, samples

from replay_service.dialects import chat, messages, responses
from replay_service.dialects.base import Reply
from replay_service.errors import UserError
from replay_service.files import recording

LOGS = st.sampled_from([jsonl(claude(qwen_lines())), *(jsonl(records) for _, records in samples().values())])
REMOVE = "(remove)"
ODD_VALUES = [REMOVE, None, True, -1, 0, 2**70, 1e308, float("nan"), "", "x", "\ud800", [], [None], [[]], {}, {"a": 1}]


def _places(value):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield value, key
        yield from _places(child)


def check(content):
    with tempfile.TemporaryDirectory() as folder:
        log, imported = Path(folder, "log.jsonl"), Path(folder, "imported.jsonl")
        log.write_bytes(content)
        try:
            runs, _ = read(log, include_errored=True)
        except UserError as error:
            assert "log.jsonl" in str(error)
            return
        for run in runs:
            for turn, _ in run.requests():
                for dialect in (chat, messages, responses):
                    assert json.loads(dialect.DIALECT.encode(dialect.compose(Reply(turn, "id", "m"))))
        imported.write_bytes(recording.HEADER + b"".join(recording.Line(trajectory=run).encode() for run in runs))
        assert len(read(imported)[0]) == len(runs)


@seed(1)
@settings(max_examples=600, deadline=None, database=None)
@given(LOGS, st.data())
def test_changed_values(log, data):
    records = [json.loads(line) for line in log.splitlines()]
    for _ in range(data.draw(st.integers(1, 2))):
        if places := list(_places(records)):
            holder, key = places[data.draw(st.integers(0, len(places) - 1))]
            if (value := data.draw(st.sampled_from(ODD_VALUES))) is REMOVE:
                del holder[key]
            else:
                holder[key] = json.loads(json.dumps(value))
    check("\n".join(map(json.dumps, records)).encode())


@seed(1)
@settings(max_examples=300, deadline=None, database=None)
@given(LOGS, st.data(), st.integers(0, 200), st.binary(max_size=4))
def test_changed_bytes(log, data, removed, inserted):
    content = log.encode()
    start = data.draw(st.integers(0, len(content)))
    check(content[:start] + inserted + content[start + removed :])
