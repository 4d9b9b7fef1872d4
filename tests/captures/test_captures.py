"""Traffic captured from real agents, where it is at hand."""

import gc
import importlib.util
import json
import random
import shutil
import sys
import warnings

import pytest
from support import SHARED, needs_captures, serving
from upstreams import SSE, Answer, mock_upstream

from replay_service.catalog.load import LoadReport, load

pytestmark = needs_captures
CAPTURES = SHARED / "captures"


def each(*patterns):
    paths = sorted(path for pattern in patterns for path in CAPTURES.glob(pattern))
    return pytest.mark.parametrize("path", paths, ids=[str(path.relative_to(CAPTURES)) for path in paths])


@pytest.fixture(scope="module")
def wirecheck():
    specification = importlib.util.spec_from_file_location("wirecheck", SHARED / "tools/wirecheck.py")
    module = importlib.util.module_from_spec(specification)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)
        specification.loader.exec_module(module)
    yield module
    with warnings.catch_warnings(action="ignore"):
        gc.collect()  # it leaves its connections open


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@each("*/*/log", "pi/*/log/*.jsonl")
def test_an_agents_own_log_answers_its_requests(wirecheck, path):
    wire = next(parent for parent in path.parents if (parent / "wire.jsonl").exists()) / "wire.jsonl"
    with serving(path) as server:
        assert wirecheck.differences(server.port, wirecheck.completed_calls(wire)) == []
        assert server.metric("replay_divergences_total") == 0


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@each("*/*/wire.jsonl")
def test_a_recording_that_was_never_closed_answers_exactly_in_any_order(wirecheck, path, tmp_path):
    calls, output = [json.loads(line) for line in path.read_bytes().split(b"\n") if line], tmp_path / "out.jsonl"

    def captured(seen):
        response = calls[len(upstream.seen) - 1]["response"]
        answer = Answer([response["body"].encode()], response["status"])
        answer.headers = SSE if seen.json().get("stream") and response["status"] == 200 else answer.headers
        return answer

    with (
        mock_upstream(captured) as upstream,
        serving(upstream=upstream.url, output=tmp_path / "open.jsonl") as proxy,
    ):
        for call in calls:
            assert wirecheck.send(proxy.port, call)[1] == call["response"]["body"]
        shutil.copy(tmp_path / "open.jsonl", output)  # what a kill would leave
    completed = wirecheck.completed_calls(path)
    kept = list(load([output], LoadReport()))
    assert sum(not each.is_error for trajectory in kept for each in trajectory.turns) == len(completed)
    assert sum(trajectory.parent_session is None for trajectory in kept) == 1
    shuffled = [*completed, *reversed(completed), *random.Random(1).sample(completed, len(completed))]
    with serving(output) as server:
        assert wirecheck.differences(server.port, shuffled, exact=True) == []
        assert server.metric("replay_divergences_total") == 0
