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


@pytest.hookimpl(hookwrapper=True, tryfirst=True)  # pytest 7 may come with a pluggy that has no `wrapper`
def pytest_runtest_makereport(item: pytest.Item, call: "pytest.CallInfo[None]") -> Generator[None, Any, None]:
    """Checked in the fixture's teardown alone, a test with a miss would be reported as passed, plus an error."""
    if call.when == "call" and (call.excinfo is None or isinstance(call.excinfo.value, Exception)):
        problem = _problem(item)
        if problem and call.excinfo:
            call.excinfo.value.add_note(problem)
        elif problem:
            call.excinfo = pytest.CallInfo.from_call(lambda: pytest.fail(problem, pytrace=False), "call").excinfo
    yield


def _problem(item: pytest.Item) -> str | None:
    for service in item.stash.get(_STARTED, []):
        try:
            service.check()
        except AssertionError as error:
            item.stash[_REPORTED] = True
            return str(error)
    return None
