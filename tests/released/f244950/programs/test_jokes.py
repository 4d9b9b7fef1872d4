"""A user's test. It would record afresh, so it passes with no model only under `--replay-record none`."""

import os

import httpx


def test_two_jokes(replay):
    service = replay(record="all", upstream=os.environ["UPSTREAM"], on_repeat="next")
    body = {"model": "scripted", "messages": [{"role": "user", "content": "Tell a joke."}], "temperature": 1}
    replies = [httpx.post(f"{service.base_url}/chat/completions", json=body, trust_env=False) for _ in range(2)]
    assert [reply.json()["choices"][0]["message"]["content"] for reply in replies] == ["Knock knock.", "A pun."]
    assert service.path.name == "test_two_jokes.json"
    assert (service.misses, service.divergences, service.drifts) == (0, 0, 0)
