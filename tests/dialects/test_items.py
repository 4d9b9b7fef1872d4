"""A history's items are remembered by their bytes. What is remembered must be what they say."""

import json

import pytest

from replay_service.dialects import DIALECTS
from replay_service.dialects.base import CallUrl, InvalidRequest
from replay_service.identity import History
from replay_service.memo import Memo

PARSERS = {dialect.name: dialect.parse for dialect in DIALECTS}
RESULTS = [{"type": "tool_result", "tool_use_id": name, "content": name} for name in "ab"]
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
HISTORIES = {
    "chat": {"messages": [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]},
    "messages": {
        "system": "system",
        "messages": [{"role": "user", "content": [*RESULTS, {"text": "user"}]}, {"role": "assistant", "content": "x"}],
    },
    "responses": {
        "instructions": "system",
        "input": [
            {"role": "user", "content": "user"},
            {"role": "assistant", "content": "x"},
            CALL,
            {"type": "function_call_output", "call_id": "a", "output": "a"},
            {"type": "additional_tools", "tools": [{"name": "g"}]},
            {"role": "user", "content": "more"},
        ],
    },
}
TEXTS = {
    "chat": ["system", "user", "assistant", "user"],
    "messages": ["system", "a", "b", "user", "x"],
    "responses": ["system", "user", "x", "a", "more"],
}


@pytest.mark.parametrize("api", HISTORIES)
@pytest.mark.parametrize("more", [{}, {"temperature": float("nan")}], ids=["strict JSON", "NaN"])
def test_a_known_history_reads_as_a_new_one(api, more):
    for _ in range(2):
        request = PARSERS[api](json.dumps(HISTORIES[api] | more).encode(), CallUrl())
        assert [message.text for message in request.messages] == TEXTS[api]
        anew = History.of(request.messages)
        assert (request.history.roles, request.history.identities) == (anew.roles, anew.identities)
        assert [tool["name"] for tool in request.tools] == ["g"] * (api == "responses")


@pytest.mark.parametrize("api", HISTORIES)
@pytest.mark.parametrize("item", [b"[]", b'"text"', b'{"role": "user", "content": "\xff"}', b'{"role": 1}'])
def test_a_bad_item_is_refused_every_time(api, item):
    for _ in range(2):
        with pytest.raises(InvalidRequest):
            PARSERS[api](b'{"messages": [%b], "input": [%b]}' % (item, item), CallUrl())


def test_a_memo_keeps_what_is_in_use_and_forgets_the_rest():
    memo, computed = Memo(3), []
    for word in "abcdefgh":
        assert memo.get_all(["kept", word], ["kept", word], lambda w: computed.append(w) or w * 2)[1] == word * 2
    assert computed == ["kept", *"abcdefgh"]
    assert memo.get("a", lambda: "anew") == "anew"
