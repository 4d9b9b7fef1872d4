"""The `replay` fixture. pytest imports this at every start, so the service's code waits until it is asked for."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from replay_service.testing import Replay

_STARTED = pytest.StashKey[list["Replay"]]()
_REPORTED = pytest.StashKey[bool]()


@pytest.fixture
def replay(request: pytest.FixtureRequest) -> Iterator[Callable[..., "Replay"]]:
    """Call it as `replay_service.testing.replaying`. The service ends with the test, which fails on a miss."""
    from replay_service.testing import replaying

    stash, services = request.node.stash, ExitStack()
    stash[_STARTED], stash[_REPORTED] = [], False

    def start(*paths: Any, **options: Any) -> "Replay":
        service = services.enter_context(replaying(*paths, **options))
        stash[_STARTED].append(service)
        return service

    yield start
    try:
        services.close()
    except AssertionError:
        if not stash[_REPORTED]:  # the miss came after the test, in another fixture's teardown
            raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Checked in the fixture's teardown alone, a test with a miss would be reported as passed, plus an error."""
    __tracebackhide__ = True
    try:
        yield
    except Exception as error:
        if problem := _problem(item):
            error.add_note(problem)
        raise
    if problem := _problem(item):
        pytest.fail(problem, pytrace=False)


def _problem(item: pytest.Item) -> str | None:
    for service in item.stash.get(_STARTED, []):
        try:
            service.check()
        except AssertionError as error:
            item.stash[_REPORTED] = True
            return str(error)
    return None
