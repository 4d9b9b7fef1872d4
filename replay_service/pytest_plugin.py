"""The `replay` fixture. pytest imports this at every start, so the service's code waits until it is asked for."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import pytest

if TYPE_CHECKING:
    from replay_service.testing import Replay

# No installer checks which pytest loads this, and pytest 6 has no stash.
_STARTED: WeakKeyDictionary[pytest.Item, list["Replay"]] = WeakKeyDictionary()
_REPORTED: WeakSet[pytest.Item] = WeakSet()


@pytest.fixture
def replay(request: pytest.FixtureRequest) -> Iterator[Callable[..., "Replay"]]:
    """Call it as `replay_service.testing.replaying`. The service ends with the test, which fails on a miss."""
    from replay_service.testing import replaying

    item, services = request.node, ExitStack()
    _STARTED[item] = []
    _REPORTED.discard(item)

    def start(*paths: Any, **options: Any) -> "Replay":
        service = services.enter_context(replaying(*paths, **options))
        _STARTED[item].append(service)
        return service

    yield start
    try:
        services.close()
    except AssertionError:
        if item not in _REPORTED:  # the miss came after the test, in another fixture's teardown
            raise


@pytest.hookimpl(hookwrapper=True, tryfirst=True)  # pytest 7 may come with a pluggy that has no `wrapper`
def pytest_runtest_makereport(item: pytest.Item, call: "pytest.CallInfo[None]") -> Generator[None, Any, None]:
    """Checked in the fixture's teardown alone, a test with a miss would be reported as passed, plus an error."""
    if call.when == "call" and (call.excinfo is None or isinstance(call.excinfo.value, Exception)):
        problem = _problem(item)
        if problem and call.excinfo:
            call.excinfo.value.add_note(problem)
        elif problem:
            call.excinfo = type(call).from_call(lambda: pytest.fail(problem, pytrace=False), "call").excinfo
    yield


def _problem(item: pytest.Item) -> str | None:
    for service in _STARTED.get(item, []):
        try:
            service.check()
        except AssertionError as error:
            _REPORTED.add(item)
            return str(error)
    return None
