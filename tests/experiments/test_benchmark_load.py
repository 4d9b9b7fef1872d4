"""The benchmark's load generator must notice every bad reply, or its figures mean nothing."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from support import turn
from upstreams import SSE, Answer, answer_with, mock_upstream

from replay_service.dialects import chat, messages, responses

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def test_each_reply_is_compared_with_its_text_in_every_api(tmp_path):
    source = Path(__file__).parents[2] / "benchmarks/load.c"
    subprocess.run(["cc", "-o", tmp_path / "load", source], check=True)
    right, wrong = ["one two three", "one two four"], ["one six three", "one two", "one two three more", ""]
    texts = [*right, *wrong, "refused", "cut"]
    (tmp_path / "requests").write_text("".join(json.dumps(text) + "\n" for text in texts))
    (tmp_path / "requests.texts").write_text(("\t".join(right) + "\n") * len(texts))
    for api, module in (("chat", chat), ("responses", responses), ("messages", messages)):

        def answer(seen, dialect=module.DIALECT):
            failures = {"refused": Answer([], 404), "cut": Answer([], headers=SSE, cut=True)}
            return failures.get(seen.json()) or answer_with(turn(seen.json(), "c"), True, dialect)

        with mock_upstream(answer) as mock:
            command = [tmp_path / "load", "-1", "-a", api, str(mock.server_port), tmp_path / "requests", "3", "20", "0"]
            figures = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        assert (figures["whole"], figures["wrong"], figures["errors"]) == (6, len(wrong), 2), api
        assert sorted(seen.json() for seen in mock.seen) == sorted(texts)
