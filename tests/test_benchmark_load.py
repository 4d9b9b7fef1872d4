"""The benchmark's load generator must notice every bad reply, or its figures mean nothing."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from support import turn
from upstreams import SSE, Answer, answer_with, mock_upstream

from replay_service.dialects import chat

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def test_each_reply_is_compared_with_its_text(tmp_path):
    subprocess.run(["cc", "-o", tmp_path / "load", Path(__file__).parents[1] / "benchmarks/load.c"], check=True)
    right = ["one two three", 'one "two"\n\\four']
    wrong = ["one six three", "one two", "one two three more", 'one "two"\n\\five', ""]
    texts = [*right, *wrong, "refused", "cut"]
    (tmp_path / "requests").write_text("".join(json.dumps(text) + "\n" for text in texts))
    (tmp_path / "requests.texts").write_text(("\t".join(json.dumps(text)[1:-1] for text in right) + "\n") * len(texts))

    def answer(seen):
        failures = {"refused": Answer([], 404), "cut": Answer([], headers=SSE, cut=True)}
        return failures.get(seen.json()) or answer_with(turn(seen.json(), "c"), True, chat.DIALECT)

    with mock_upstream(answer) as mock:
        command = [tmp_path / "load", "-1", str(mock.server_port), tmp_path / "requests", "3", "20", "0"]
        figures = json.loads(subprocess.check_output(command))
    assert (figures["whole"], figures["wrong"], figures["errors"]) == (len(right + wrong), len(wrong), 2)
    assert sorted(seen.json() for seen in mock.seen) == sorted(texts)
