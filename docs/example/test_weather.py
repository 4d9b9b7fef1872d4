import os

from weather import answer

UPSTREAM = os.environ.get("UPSTREAM", "https://api.openai.com/v1")


def test_it_advises_an_umbrella(replay, monkeypatch):
    service = replay(record="once", upstream=UPSTREAM)
    for name, value in service.environment.items():
        monkeypatch.setenv(name, value)

    assert "umbrella" in answer("Do I need an umbrella in Oslo today?").lower()
