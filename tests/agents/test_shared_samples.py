"""Real agents' logs, kept outside the repository, against the counts and the traffic recorded beside them."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from replay_service.catalog.load import LoadReport, load
from replay_service.dialects import chat, messages, responses
from replay_service.dialects.base import CallUrl
from replay_service.dialects.sse import EventReader
from replay_service.errors import UserError

SHARED = Path(__file__).resolve().parents[3] / "shared"
EXPECTED = SHARED / "corpus" / "expected.json"
pytestmark = pytest.mark.skipif(not EXPECTED.exists(), reason="the sample logs are not here")

COUNTS = json.loads(EXPECTED.read_bytes())["files"] if EXPECTED.exists() else {}
INPUTS = SHARED / "inputs" / "expected.json"
INPUT_COUNTS = json.loads(INPUTS.read_bytes()) if INPUTS.exists() else {}
CAPTURED_LOGS = sorted(SHARED.glob("captures/*/*/log")) + sorted(SHARED.glob("captures/pi/*/log/session.jsonl"))
DIALECTS = {"completions": chat.DIALECT, "responses": responses.DIALECT, "messages": messages.DIALECT}

# Where a replay needs something other than what the file shows at face value: {file: {run: counts}}.
CORRECTIONS = {
    # The model wrote JSON text. Harbor invented the calls, and terminus-2 could not run them.
    "atif/terminus2-invalid-json.json": {0: {"tool_calls": 0}},
    "atif/terminus2-summarization/trajectory.json": {
        0: {"tool_calls": 0, "model_calls": 10, "completion_tokens": 1030}
    },
    # `api_calls` is 5: the final submit is a reply too, and the run cannot end without it.
    "swe-agent/6e44b9__sweagenttestrepo-1c2844.traj": {0: {"model_calls": 5, "tool_calls": 5}},
    # A total over three calls is no call's usage.
    "verifiers-v0/dev442.results.jsonl": {2: {"completion_tokens": 0}, 3: {"completion_tokens": 0}},
    # The `compacted` line stands for a summary call.
    "codex/0.144-basic.jsonl": {0: {"model_calls": 3}},
}


@pytest.mark.parametrize("name", COUNTS)
def test_corpus_counts(name):
    corrected = [{**run, **CORRECTIONS.get(name, {}).get(number, {})} for number, run in enumerate(COUNTS[name])]
    expected = [run for run in corrected if run["model_calls"]]
    loading = load([EXPECTED.parent / name], LoadReport(), include_errored=True)
    if not expected:
        with pytest.raises(UserError, match=r"no model reply|not a log"):
            list(loading)
        return
    for trajectory, run in zip(loading, expected, strict=True):
        turns = trajectory.turns
        assert len(turns) == run["model_calls"]
        assert sum(len(turn.calls) for turn in turns) == run["tool_calls"]
        assert sum(turn.usage.completion_tokens for turn in turns if turn.usage) == (run["completion_tokens"] or 0)
        assert trajectory.instance_id == (None if run["instance_id"] is None else str(run["instance_id"]))
        assert trajectory.reward == run.get("reward", trajectory.reward)
        _, opening = next(trajectory.requests())
        assert any(message.role == "user" and message.text.startswith(run["first_user"]) for message in opening)


@pytest.mark.parametrize("name", INPUT_COUNTS)
def test_input_counts(name):
    if name.endswith(".parquet"):
        pytest.importorskip("pyarrow")
    runs = list(load([INPUTS.parent / name], LoadReport()))
    turns = [turn for run in runs for turn in run.turns]
    counts = {"trajectories": len(runs), "turns": len(turns), "tool_calls": sum(len(turn.calls) for turn in turns)}
    assert counts == INPUT_COUNTS[name]


def _comparable(history):
    """System prompts are trimmed in the captures, and most agents serialise arguments anew."""
    return [
        (message.role, message.text, message.call_id, [(call.id, call.name) for call in message.calls])
        for message in history
        if message.role != "system"
    ]


def _typed(turn):
    """A log adds fields of its own to an item."""
    return [replace(part, native=None) for part in turn.parts]


def _main_calls(wire):
    for line in wire.read_bytes().splitlines():
        call = json.loads(line)
        if call["kind"] == "main" and call["response"]["status"] == 200:
            dialect = DIALECTS[call["path"].split("?")[0].rsplit("/", 1)[1]]
            request = dialect.parse(json.dumps(call["body"]).encode(), CallUrl())
            if request.stream:
                body = dialect.assemble(EventReader().feed(call["response"]["body"].encode()))
                reply = body and dialect.read_reply(body)
            else:
                reply = dialect.read_reply(json.loads(call["response"]["body"]))
            if reply:
                yield reply, request.messages


@pytest.mark.parametrize("log", CAPTURED_LOGS, ids=lambda log: "/".join(log.relative_to(SHARED).parts[1:]))
def test_requests_and_replies_are_those_on_the_wire(log):
    case = next(folder for folder in log.parents if (folder / "wire.jsonl").exists())
    recorded = [pair for run in load([log], LoadReport()) for pair in run.requests() if not pair[0].side]
    sent = list(_main_calls(case / "wire.jsonl"))
    assert len(recorded) == len(sent)
    for reply, request in sent:
        (turn,) = [turn for turn, history in recorded if _comparable(history) == _comparable(request)]
        assert _comparable([turn.as_message()]) == _comparable([reply.as_message()])
        assert (turn.reasoning, turn.finish_reason, turn.usage) == (reply.reasoning, reply.finish_reason, reply.usage)
        assert turn.rebuilt or _typed(turn) == _typed(reply)
