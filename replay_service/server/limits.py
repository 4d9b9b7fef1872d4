"""One worker's limits on what all its clients hold together, and the count of what each limit refused."""

import errno
import logging
import math
import os
import resource
import time

from replay_service.server.metrics import Limit, Metrics
from replay_service.settings import Settings

log = logging.getLogger(__name__)

_QUIET_SECONDS = 10  # between two log lines about one limit


class Limits:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.bytes_in_flight = 0
        self.most_in_flight = max(settings.max_in_flight_bytes, settings.max_body_bytes)  # a lone body always fits
        self.stall_seconds = settings.send_timeout
        self._metrics = metrics
        self._last_logged: dict[Limit, float] = {}
        self._is_out_of_files = False

    def note_refusal(self, limit: Limit, message: str) -> None:
        self._metrics.count("limits_reached", limit)
        if (now := time.monotonic()) - self._last_logged.get(limit, -math.inf) >= _QUIET_SECONDS:
            self._last_logged[limit] = now
            log.warning("%s", message, extra={"fields": {"limit": limit}})

    def check_open_files(self) -> None:
        """With no descriptor left, libuv closes new connections and tells nobody."""
        was_out, self._is_out_of_files = self._is_out_of_files, False
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            self._is_out_of_files = error.errno in (errno.EMFILE, errno.ENFILE)
        if self._is_out_of_files and not was_out:
            most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            advice = f"raise `ulimit -n` above {most}, or add --workers"
            self.note_refusal("open_files", f"out of file descriptors, so new connections are dropped: {advice}")
