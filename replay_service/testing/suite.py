"""A pytest session's services: one address for all tests, each test's file, and the files that no test uses."""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import pytest

from replay_service.errors import UserError
from replay_service.recorder.takes import Take
from replay_service.testing.listener import Listener
from replay_service.testing.service import Moment, Replay, serving
from replay_service.testing.upstreams import remember_displaced, with_own_keys

_LONGEST_NAME = 120
_FOLDER = "recordings"


class Suite:
    def __init__(self, config: "pytest.Config", left_out: list[pytest.Item]) -> None:
        self._config = config
        self._left_out = left_out  # the tests that were deselected or skipped, or that failed
        self._starters: dict[pytest.Item, Starter] = {}
        self._early, self._cleanup = ExitStack(), ExitStack()
        self._shared: set[Take] = set()
        self.opened: set[Path] = set()

    @cached_property
    def listener(self) -> Listener:
        listener = Listener()
        self._cleanup.callback(listener.close)
        return listener

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return _arguments_in(self._config.getini("replay_defaults"))

    def point_early(self) -> None:
        variables = with_own_keys(self.listener.url)
        remember_displaced(variables)
        self._early.enter_context(_in_environment(variables))

    def end_early(self) -> None:
        self._early.close()

    def starter_of(self, item: pytest.Item) -> "Starter":
        if item not in self._starters:
            self._starters[item] = Starter(self, item)
        return self._starters[item]

    def share(self, takes: Iterable[Take], scope: str) -> None:
        """Unless all of their tests run in this process, such takes lack calls that are still wanted."""
        is_narrowed = scope in ("package", "session") and bool(self._config.getoption("file_or_dir"))
        is_partial = is_narrowed or not self.runs_all_tests() or hasattr(self._config, "workerinput")
        for take in takes:
            take.is_partial = take.is_partial or bool(is_partial)
            self._shared.add(take)
            self.opened.add(take.path)

    def note_unfinished(self, item: pytest.Item) -> None:
        for take in self._shared:
            take.is_partial = True
        if item in self._starters:
            self._starters[item].spoil()

    def check(self, item: pytest.Item, call: "pytest.CallInfo[None]") -> None:
        """Put what is wrong into the result of this phase of the test."""
        starter = self._starters.pop(item, None) if call.when == "teardown" else self._starters.get(item)
        if starter is None:
            return
        if call.when == "teardown":
            if call.excinfo:
                starter.spoil()
            error = type(call).from_call(starter.close, "teardown").excinfo
            call.excinfo = call.excinfo or error
        elif call.excinfo and isinstance(call.excinfo.value, Exception):
            if problem := starter.problem("during"):
                call.excinfo.value.add_note(problem)
        elif call.when == "call" and not call.excinfo:
            starter.begin_teardown()
            if found := starter.problem("returned"):
                call.excinfo = type(call).from_call(lambda: pytest.fail(found, pytrace=False), "call").excinfo

    def unused_recordings(self, session: "pytest.Session") -> list[str]:
        """Those of the collected modules, and of modules that are gone."""
        if self._picks_tests():
            return []
        items = [*session.items, *self._left_out]
        modules, used = {_module_of(item) for item in items}, set(self.opened)
        for item in items:
            markers = list(item.iter_markers("replay"))
            used |= {path.resolve() for marker in markers for path in _paths_of(marker, item)}
            if markers or "replay" in getattr(item, "fixturenames", ()):
                names = _recording_names(item)
                while (path := next(names)).exists():
                    used.add(path.resolve())
        return sorted(
            str(path)
            for parent in {module.parent for module in modules}
            for path in (parent / _FOLDER).glob("*/*.json")
            if path.resolve() not in used and _is_known_module(parent / f"{path.parent.name}.py", modules)
        )

    def close(self) -> None:
        with self._cleanup, self._early:
            for starter in self._starters.values():  # the run was interrupted
                starter.spoil()
                starter.close()

    def runs_all_tests(self) -> bool:
        return not (self._left_out or self._picks_tests())

    def _picks_tests(self) -> bool:
        return any("::" in argument for argument in self._config.args) or bool(self._config.getoption("lf", False))


class Starter:
    """The value of the `replay` fixture."""

    def __init__(self, suite: Suite, item: pytest.Item) -> None:
        self._suite, self._item, self._names = suite, item, _recording_names(item)
        self._marked: Replay | None = None
        self._of_marker, self._of_calls = ExitStack(), ExitStack()
        self._services: list[Replay] = []
        self._is_reported = False

    def __call__(self, *paths: Any, **arguments: Any) -> Replay:
        if self._marked and not paths and not arguments:
            return self._marked
        defaults = self._suite.defaults if arguments.get("record") is not None else {}
        return self._start(self._of_calls, paths, defaults | arguments)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._marked is None:
            raise AttributeError(f"`replay` has no {name}: call it, or mark the test with @pytest.mark.replay")
        return getattr(self._marked, name)

    def start_marked(self) -> None:
        """The marker that is nearest to the test has the last word."""
        paths: tuple[Any, ...] = ()
        arguments = {"record": "once", **self._suite.defaults}
        for marker in reversed(list(self._item.iter_markers("replay"))):
            paths, arguments = _paths_of(marker, self._item) or paths, {**arguments, **marker.kwargs}
        if paths[1:] and arguments["record"] == "once":  # nothing says which of them to record to
            arguments = {"strict": True, "play_all": True, **arguments, "record": None, "upstream": None}
        self._marked = self._start(self._of_marker, paths, arguments, may_be_missing=not paths)
        self._of_marker.enter_context(_in_environment(self._marked.environment))

    def problem(self, moment: Moment) -> str | None:
        return next(filter(None, (service.problem(moment) for service in self._services)), None)

    def begin_teardown(self) -> None:
        for take in self._takes():
            take.teardown_began = time.time()

    def spoil(self) -> None:
        self._is_reported = True
        for take in self._takes():
            take.spoil()

    def close_called(self) -> None:
        self._close(self._of_calls)

    def close(self) -> None:
        self._close(self._of_marker)

    def _takes(self) -> list[Take]:
        return [service.take for service in self._services if service.take]

    def _close(self, services: ExitStack) -> None:
        __tracebackhide__ = True
        try:
            services.close()
        except AssertionError:
            if not self._is_reported:  # the miss came after the test, in a fixture's teardown
                raise

    def _start(self, stack: ExitStack, paths: tuple[Any, ...], arguments: Mapping[str, Any], **of_take: Any) -> Replay:
        if paths:  # other tests may name the same file
            of_take["test"] = f"{_module_of(self._item).name}::{self._item.nodeid.partition('::')[2]}"
            of_take["all_tests_run"] = self._suite.runs_all_tests()
        elif arguments.get("record") is not None:
            paths = (next(self._names),)
        self._suite.opened.update(Path(path).resolve() for path in paths)
        self._services.append(stack.enter_context(serving(paths, arguments, self._suite.listener, **of_take)))
        return self._services[-1]


@contextmanager
def _in_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """What a fixture of wider scope sets meanwhile stays."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if os.environ.get(name) == variables[name]:
                del os.environ[name]
                os.environ.update({} if value is None else {name: value})


def _arguments_in(lines: Iterable[str]) -> dict[str, Any]:
    """A name that is given twice makes a list, and `upstream.API` a mapping."""
    values: dict[str, list[Any]] = {}
    for line in lines:
        name, has_value, text = (part.strip() for part in line.partition("="))
        if not has_value:
            raise UserError("each line of replay_defaults must be NAME=VALUE, such as fresh=dates")
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            text = text[1:-1]
        values.setdefault(name, []).append({"true": True, "false": False}.get(text.lower(), text))
    arguments = {name: each if each[1:] else each[0] for name, each in values.items()}
    by_api = {name[len("upstream.") :]: arguments.pop(name) for name in values if name.startswith("upstream.")}
    if by_api and "upstream" in arguments:
        raise UserError("replay_defaults has both upstream= and upstream.API=: keep one kind")
    return arguments | ({"upstream": by_api} if by_api else {})


def _module_of(item: pytest.Item) -> Path:
    return Path(getattr(item, "path", None) or item.fspath)  # pytest 6 has no `path`


def _paths_of(marker: Any, item: pytest.Item) -> tuple[Path, ...]:
    """A file beside the test is found wherever pytest was started. If it were not, it would be recorded anew."""
    folder = _module_of(item).parent
    return tuple(folder / path if (folder / path).exists() else Path(path) for path in marker.args)


def _is_known_module(module: Path, collected: set[Path]) -> bool:
    """Whether we know all of its tests: it was collected, or it was a test module and is gone."""
    is_gone = not module.exists() and (module.stem.startswith("test_") or module.stem.endswith("_test"))
    return module in collected or is_gone


def _recording_names(item: pytest.Item) -> Iterator[Path]:
    """`recordings/MODULE/CLASS.TEST.json` beside the test, and `-2` and so on for its further services."""
    module = _module_of(item)
    name = ".".join([*(node.name for node in item.listchain() if isinstance(node, pytest.Class)), item.name])
    if not re.fullmatch(rf"[\w.]{{1,{_LONGEST_NAME}}}", name, re.ASCII):  # parameters may differ in any character
        words = "-".join(re.findall(r"[\w.]+", name, re.ASCII))[:_LONGEST_NAME]
        name = f"{words}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
    for number in count(1):
        yield module.parent / _FOLDER / module.stem / f"{name}{f'-{number}' if number > 1 else ''}.json"
