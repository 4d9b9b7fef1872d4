"""A request that comes again skips the matcher, unless anything at all could make its reply another."""

from support import history, serving, store, task, text_of

from replay_service.matching.matcher import Matcher

FIRST, SECOND = task("a", tag="first"), task("a", tag="second")
OPENING = history(FIRST, 0)


def test_a_repeat_gets_the_same_bytes_and_is_counted_without_matching(serve, monkeypatch):
    server = serve(FIRST)
    first = server.chat(OPENING, stream=True)
    monkeypatch.delattr(Matcher, "match")
    again = server.chat(OPENING, stream=True)
    assert (again.content, again.headers["x-replay-turn"]) == (first.content, "0")
    assert server.metric("replay_requests_total", api="chat", outcome="hit") == 2


def test_another_path_or_header_is_another_request(serve):
    server = serve(FIRST, SECOND)
    by_path = [server.chat(OPENING, f"/attempts/{n}/chat/completions") for n in (0, 1)]
    by_header = [server.chat(OPENING, headers={"x-replay-attempt": n}) for n in "01"]
    assert list(map(text_of, by_path + by_header)) == [FIRST.turns[0].text, SECOND.turns[0].text] * 2


def test_drift_is_counted_every_time(serve):
    server = serve(FIRST, SECOND)
    assert [server.chat(OPENING).headers["x-replay-drift"] for _ in range(2)] == ["choice"] * 2
    assert server.metric("replay_drift_total", kind="choice") == 2


def test_every_repeat_reaches_the_journal(tmp_path):
    with serving(store(tmp_path / "s.jsonl", FIRST), journal=tmp_path / "j") as server:
        for _ in range(2):
            server.chat(OPENING)
        server.http.post("/journal/flush")
        (journal,) = (tmp_path / "j").iterdir()
        assert journal.read_text().count('"hit"') == 2
