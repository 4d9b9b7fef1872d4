"""The quick ways through usual logs give what the general ones do, or stand aside."""

import copy
import json

import pytest
from log_samples import ANSWER, TASK, assistant, chat, completion, mini, read, user

from replay_service.agents.common.chatlog import ChatLog
from replay_service.agents.mini_swe_agent.log import trajectory_of
from replay_service.agents.mini_swe_agent.usual import UsualLog
from replay_service.files.records import quietly

REMOVE = "(remove)"


def _reply(time, *said, finish_reason="stop", **more):
    message = assistant(*said, **more)
    response = completion(copy.deepcopy(message), finish_reason=finish_reason)
    response["usage"]["completion_tokens_details"] = {"reasoning_tokens": 2}
    return {**message, "extra": {"response": response, "timestamp": time, "cost": 0.1}}


def _with_calls():
    result = {"role": "tool", "tool_call_id": "c1", "content": "no rule", "extra": {"returncode": 2, "timestamp": 11}}
    replies = _reply(10, "Building.", "c1", reasoning_content="Hm."), _reply(12.5, ANSWER, finish_reason="length")
    return [user(TASK), replies[0], result, replies[1], user("More?"), {"role": "exit", "content": ""}]


def _in_text():
    output = {**user("<returncode>2</returncode>"), "extra": {"returncode": 2}}
    return [{"role": "system", "content": "Be brief."}, user(TASK), _reply(10, "make"), output]


def _quickly(path, document):
    path.write_text(json.dumps(document, indent=2))
    usual = quietly(path).document(UsualLog)
    return usual and usual.trajectory()


def _paths(value, path=()):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, key)
        yield from _paths(child, (*path, key))


def _changed(document):
    """Copies of it, each with one value removed or replaced."""
    for *parents, key in _paths(document):
        for value in (REMOVE, None, "", "x", 0):
            holder = changed = copy.deepcopy(document)
            for parent in parents:
                holder = holder[parent]
            if value is REMOVE:
                del holder[key]
            else:
                holder[key] = value
            yield changed


def test_plain_messages_read_at_once_give_what_they_do_one_by_one():
    messages = [*chat(), user("More?"), assistant(None, "c2", "c3", reasoning_content="Hm."), chat()[2]]
    taken = 0
    for changed in (messages, *_changed(messages)):
        at_once, singly = ChatLog(tools=()), ChatLog(tools=())
        if at_once._took_plainly(changed):
            singly._took_plainly = lambda logged: False
            singly.take(changed)
            del singly._took_plainly
            assert vars(at_once) == vars(singly), changed
            taken += 1
    assert taken > 20


@pytest.mark.parametrize("messages", [_with_calls, _in_text])
def test_both_ways_agree_whatever_is_changed(tmp_path, messages):
    log, document = tmp_path / "a.traj.json", {**mini(messages()), "instance_id": "a"}
    assert _quickly(log, document) == trajectory_of(document)
    for changed in _changed(document):
        if run := _quickly(log, changed):
            assert run == trajectory_of(changed), changed


def test_a_field_that_the_quick_way_does_not_know_is_kept(tmp_path):
    thinking = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]
    assert _quickly(tmp_path / "log", mini([user(TASK), _reply(10, ANSWER, thinking_blocks=thinking)])) is None
    (run,), _ = read(tmp_path)
    assert run.turns[0].parts[0].signature == "s"
