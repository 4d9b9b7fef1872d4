import json
from functools import cache

import pytest
from public_surface import run
from released_tools import RELEASES, unpack

collect_ignore = [release.name for release in RELEASES]


@pytest.fixture(scope="session", params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def copy(release, tmp_path):
    """The release's files, for a test that changes them."""
    return unpack(release, tmp_path)


@pytest.fixture(scope="session")
def stored(release, tmp_path_factory):
    """The release's files, for tests that only read them."""
    return unpack(release, tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def printed(stored):
    """The JSON that a command prints about the stored files. Each command runs once."""
    return cache(lambda *arguments: json.loads(run(*arguments, "--json", cwd=stored)))


@pytest.fixture(scope="session")
def rescored(stored):
    scorers = "--scorer", "scorers:sizes", "--scorer", "scorers:reply"
    run("rescore", "../sweep-finished", *scorers, "-r", "2", "-o", "../rescored", cwd=stored / "programs")
    return stored / "rescored"
