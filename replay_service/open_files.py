"""Each stream is an open file, and the usual limit of 1,024 is soon reached."""

import resource
from contextlib import suppress


def raise_open_file_limit() -> None:
    _, allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (allowed, 1 << 20, 10240):  # macOS reports "unlimited", and then refuses it
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, allowed))
            return
