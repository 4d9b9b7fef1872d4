"""Runs one command, and ends all that it started once our parent lets go of the lifeline or dies.

This is a script, and there is one for each trial, so it imports next to nothing.
Arguments: the lifeline's descriptor, the grace in seconds, other descriptors to hold (comma-separated), the command.
It writes one line to the lifeline: `exit N`, or `error CAUSE` if the command could not start.
"""

import os
import select
import signal
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.02
_KILL_SECONDS = 3.0  # then give up: what runs as another user cannot be ended


def _adopt_orphans() -> bool:
    """Agents start their tools in sessions of their own, where a signal to the group does not reach."""
    if sys.platform != "linux" or not os.access("/proc/self/stat", os.R_OK):
        return False
    try:
        import ctypes
    except ImportError:
        return False
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0) == 0)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
                children.setdefault(int(stat.read().rpartition(b")")[2].split()[1]), []).append(int(name))
        except (OSError, IndexError):
            continue
    found = [os.getpid()]
    for process in found:
        found += children.pop(process, [])
    return found[1:]


def _signal(process: int, number: int) -> bool:
    try:
        os.kill(process, number)
    except OSError:
        return False
    return True


def _tell(lifeline: int, line: str) -> None:
    try:  # noqa: SIM105
        os.write(lifeline, f"{line}\n".encode(errors="replace"))
    except OSError:
        pass  # the parent is gone


class _Family:
    def __init__(self, lifeline: int, command: list[str]) -> None:
        self._lifeline = lifeline
        self._adopts = _adopt_orphans()
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        self._leader = os.posix_spawnp(command[0], command, os.environ, setpgroup=0, setsigdef=ignored_by_python)

    def is_alive(self) -> bool:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._leader:
                    _tell(self._lifeline, f"exit {os.waitstatus_to_exitcode(ended[1])}")
        except ChildProcessError:
            return not self._adopts and _signal(-self._leader, 0)
        return True

    def end(self, grace: float) -> None:
        self._signal_all(signal.SIGTERM)
        deadline = time.monotonic() + grace
        while self.is_alive() and time.monotonic() < deadline + _KILL_SECONDS:
            if time.monotonic() >= deadline:
                self._signal_all(signal.SIGKILL)
            time.sleep(_POLL_SECONDS)

    def _signal_all(self, number: int) -> None:
        for process in _descendants() if self._adopts else [-self._leader]:
            _signal(process, number)


def main() -> None:
    lifeline, grace, held, command = int(sys.argv[1]), float(sys.argv[2]), sys.argv[3], sys.argv[4:]
    for descriptor in [lifeline, *map(int, filter(None, held.split(",")))]:
        os.set_inheritable(descriptor, False)
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    try:
        family = _Family(lifeline, command)
    except (OSError, ValueError) as error:
        _tell(lifeline, f"error {getattr(error, 'strerror', error)}")
        return
    os.dup2(2, 1)  # whoever reads the command's output must see it end
    os.dup2(lifeline, 0)  # `select` refuses high descriptors
    while family.is_alive():
        readable = select.select([0, signals], [], [])[0]
        if 0 in readable or signal.SIGTERM in os.read(signals, 4096):
            family.end(grace)
            return


if __name__ == "__main__":
    main()
