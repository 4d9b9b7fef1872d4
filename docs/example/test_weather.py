import pytest
from weather import answer


@pytest.mark.replay
def test_it_advises_an_umbrella():
    assert "umbrella" in answer("Do I need an umbrella in Oslo today?").lower()
