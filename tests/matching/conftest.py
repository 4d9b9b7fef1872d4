from contextlib import ExitStack

import pytest
from proxied import recorded
from support import serving


@pytest.fixture
def proxied(tmp_path):
    """Starts a server on calls that the proxy recorded."""
    with ExitStack() as servers:
        yield lambda *calls, **options: servers.enter_context(
            serving(recorded(tmp_path / "p.jsonl", *calls), **options)
        )
