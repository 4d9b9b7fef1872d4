"""The `replay` fixture. pytest imports this at every start, so the service's code waits until it is asked for."""

import hashlib
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import pytest

if TYPE_CHECKING:
    from replay_service.testing import Replay

# No installer checks which pytest loads this, and pytest 6 has no stash.
_STARTED: WeakKeyDictionary[pytest.Item, list["Replay"]] = WeakKeyDictionary()
_REPORTED: WeakSet[pytest.Item] = WeakSet()
_MODE_VARIABLE = "REPLAY_RECORD"
_LONGEST_NAME = 120


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.getgroup("replay-service").addoption(
        "--replay-record",
        choices=("once", "new", "all", "none"),
        help="Use this mode wherever a test gives record=. With `none`, no such test calls a provider.",
    )


def pytest_configure(config: "pytest.Config") -> None:
    """Through the environment, so that it also reaches `replaying`."""
    if mode := config.getoption("--replay-record"):
        patch = pytest.MonkeyPatch()
        patch.setenv(_MODE_VARIABLE, mode)
        config.add_cleanup(patch.undo)


@pytest.fixture
def replay(request: pytest.FixtureRequest) -> Iterator[Callable[..., "Replay"]]:
    """Call it as `replay_service.testing.replaying`. The service ends with the test, which fails on a miss."""
    from replay_service.testing import replaying

    item, services = request.node, ExitStack()
    _STARTED[item] = []
    _REPORTED.discard(item)
    names = _recording_names(item)

    def start(*paths: Any, **options: Any) -> "Replay":
        if not paths and options.get("record") is not None:
            paths = (next(names),)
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
    report = (yield).get_result()
    if report.failed or hasattr(report, "wasxfail"):
        _spoil_recordings()
    elif report.skipped:  # a fixture of wider scope goes on with the other tests
        _spoil_recordings(service.path for service in _STARTED.get(item, []))


def pytest_keyboard_interrupt() -> None:
    _spoil_recordings()


def _spoil_recordings(paths: Iterable[Path | None] | None = None) -> None:
    """Those that are being made now, or only those at `paths`, will not be saved."""
    if takes := sys.modules.get("replay_service.recorder.takes"):
        wanted = None if paths is None else set(paths)
        for take in list(takes.OPEN_TAKES):
            take.is_spoiled = take.is_spoiled or wanted is None or take.path in wanted


def _recording_names(item: pytest.Item) -> Iterator[Path]:
    """`recordings/MODULE/CLASS.TEST.json` beside the test, and `-2` and so on for its further services."""
    module = Path(getattr(item, "path", None) or item.fspath)  # pytest 6 has no `path`
    name = ".".join([*(node.name for node in item.listchain() if isinstance(node, pytest.Class)), item.name])
    if not re.fullmatch(rf"[\w.]{{1,{_LONGEST_NAME}}}", name, re.ASCII):  # parameters may differ in any character
        words = "-".join(re.findall(r"[\w.]+", name, re.ASCII))[:_LONGEST_NAME]
        name = f"{words}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
    for number in count(1):
        yield module.parent / "recordings" / module.stem / f"{name}{f'-{number}' if number > 1 else ''}.json"


def _problem(item: pytest.Item) -> str | None:
    for service in _STARTED.get(item, []):
        try:
            service.check()
        except AssertionError as error:
            _REPORTED.add(item)
            return str(error)
    return None
