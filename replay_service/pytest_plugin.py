"""The `replay` marker and fixture. pytest imports this at every start, so all else waits until it is asked for."""

import os
import sys
from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from replay_service.testing.suite import Starter, Suite

_MODE_VARIABLE = "REPLAY_RECORD"
_EARLY = "Point the SDKs' variables at the service before collection, for clients that are built at import time."


def pytest_addoption(parser: "pytest.Parser") -> None:
    group = parser.getgroup("replay-service")
    group.addoption(
        "--replay-record",
        choices=("once", "new", "all", "none"),
        help="Use this mode wherever a test has the marker or gives record=. With `none`, none calls a provider.",
    )
    group.addoption("--replay-early", action="store_true", help=_EARLY)
    parser.addini("replay_early", _EARLY, type="bool", default=False)
    parser.addini("replay_defaults", "Arguments for the marker and for record=, as NAME=VALUE lines.", type="linelist")


def pytest_load_initial_conftests(early_config: "pytest.Config") -> None:
    if early_config.known_args_namespace.replay_early or early_config.getini("replay_early"):
        _suite(early_config).point_early()


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line("markers", "replay(*paths, **arguments): record the test's model calls once, then replay")
    if mode := config.getoption("--replay-record"):  # through the environment, so that it also reaches `replaying`
        patch = pytest.MonkeyPatch()
        patch.setenv(_MODE_VARIABLE, mode)
        config.add_cleanup(patch.undo)
    if config.getoption("dist", "no") != "no" and not hasattr(config, "workerinput"):
        _end_early(config)  # xdist's workers inherit our variables, and each starts a service of its own


def pytest_collection_finish(session: "pytest.Session") -> None:
    _end_early(session.config)


def pytest_deselected(items: Sequence[pytest.Item]) -> None:
    for item in items:
        vars(item.config).setdefault("_replay_left_out", []).append(item)


@pytest.fixture
def replay(request: pytest.FixtureRequest) -> "Starter":
    """Call it as `replay_service.testing.replaying`. In a test with the marker, it is also the marker's service."""
    starter = _suite(request.config).starter_of(request.node)
    request.addfinalizer(starter.close_called)
    return starter


def pytest_runtest_setup(item: pytest.Item) -> None:
    """This follows the marks that skip a test, and comes before its fixtures, which may build a client."""
    if item.get_closest_marker("replay"):
        _suite(item.config).starter_of(item).start_marked()


@pytest.hookimpl(hookwrapper=True)  # pytest 7 may come with a pluggy that has no `wrapper`
def pytest_fixture_setup(fixturedef: Any, request: pytest.FixtureRequest) -> Generator[None, Any, None]:
    """A recording that a fixture of wider scope opens belongs to several tests."""
    before = set(_open_takes())
    yield
    if fixturedef.scope != "function" and (opened := set(_open_takes()) - before):
        _suite(request.config).share(opened, fixturedef.scope)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: "pytest.CallInfo[None]") -> Generator[None, Any, None]:
    """Checked at its teardown alone, a test with a miss would be reported as passed, plus an error."""
    suite = _started_suite(item.config)
    if suite:
        suite.check(item, call)
    report = (yield).get_result()
    if report.failed or hasattr(report, "wasxfail"):
        _spoil_open_takes()
    if not report.passed:
        vars(item.config).setdefault("_replay_left_out", []).append(item)
        if suite:
            suite.note_unfinished(item)


def pytest_keyboard_interrupt() -> None:
    _spoil_open_takes()


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: "pytest.Session") -> None:
    if (suite := _started_suite(session.config)) and getattr(session, "items", None):  # xdist's controller has none
        if session.shouldstop or session.shouldfail:
            _spoil_open_takes()
        unused = suite.unused_recordings(session)
        getattr(session.config, "workeroutput", vars(session.config))["_replay_unused"] = unused


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Each of xdist's workers knows only what its own tests opened."""
    if (unused := getattr(node, "workeroutput", {}).get("_replay_unused")) is not None:
        earlier = vars(node.config).get("_replay_unused", unused)
        node.config._replay_unused = [path for path in unused if path in earlier]


def pytest_terminal_summary(terminalreporter: Any, config: "pytest.Config") -> None:
    if unused := vars(config).get("_replay_unused"):
        terminalreporter.section("recordings that no test uses")
        for path in unused:
            terminalreporter.line(os.path.relpath(path))


def _suite(config: "pytest.Config") -> "Suite":
    """It is kept on `config`. No installer checks which pytest loads this, and pytest 6 has no stash."""
    from replay_service.testing.suite import Suite

    suite = _started_suite(config)
    if suite is None:
        suite = vars(config)["_replay_suite"] = Suite(config, vars(config).setdefault("_replay_left_out", []))
        config.add_cleanup(suite.close)
    return suite


def _started_suite(config: "pytest.Config") -> "Suite | None":
    return vars(config).get("_replay_suite")


def _end_early(config: "pytest.Config") -> None:
    if suite := _started_suite(config):
        suite.end_early()


def _open_takes() -> Iterable[Any]:
    return getattr(sys.modules.get("replay_service.recorder.takes"), "OPEN_TAKES", ())


def _spoil_open_takes() -> None:
    for take in _open_takes():
        take.spoil()
