import json
from contextlib import chdir
from functools import cache

import pytest
from public_surface import run
from released_tools import RELEASES, unpack
from sweeping import cli

collect_ignore = [release.name for release in RELEASES]


def pytest_generate_tests(metafunc):
    """A test runs for every release, unless it names its own with `held`."""
    if "release" in metafunc.fixturenames:
        named = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
        if not any("release" in names for names in named):
            metafunc.parametrize("release", RELEASES, ids=lambda release: release.name)


@cache
def _unpacked(release, base):
    return unpack(release, base / "released")


@cache
def _output(folder, *arguments):
    with chdir(folder):
        status, output = cli(*arguments)
    assert status == 0
    return output


@cache
def _rescored(folder):
    """In a process of its own, since each release has a module named `scorers`."""
    scorers = "--scorer", "scorers:sizes", "--scorer", "scorers:reply"
    run("rescore", "../sweep-finished", *scorers, "-r", "2", "-o", "../rescored", cwd=folder / "programs")
    return folder / "rescored"


@pytest.fixture
def copy(release, tmp_path):
    """The release's files, for a test that changes them."""
    return unpack(release, tmp_path)


@pytest.fixture
def stored(release, tmp_path_factory):
    """The release's files, shared by the tests that only read them."""
    return _unpacked(release, tmp_path_factory.getbasetemp())


@pytest.fixture
def printed(stored):
    """The JSON that a command prints about the stored files. Each command runs once."""
    return lambda *arguments: json.loads(_output(stored, *arguments, "--json"))


@pytest.fixture
def rescored(stored):
    return _rescored(stored)
