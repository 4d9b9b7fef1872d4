"""Log lines as text or JSON. An event is always one line, whatever a user's text holds."""

import json
import logging
import re
import sys
from datetime import UTC, datetime
from typing import Any, Literal

from replay_service.secrets import Secrets

LogFormat = Literal["text", "json"]
_BARE = re.compile(r"[\w.:/@+-]+", re.ASCII)


class _Formatter(logging.Formatter):
    def __init__(self, log_format: LogFormat, secrets: Secrets) -> None:
        super().__init__()
        self._as_json, self._secrets = log_format == "json", secrets.only_keys

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, Any] = {k: v for k, v in getattr(record, "fields", {}).items() if v is not None}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        message, fields = self._secrets.removed_from([record.getMessage().strip(), fields])
        if self._as_json:
            return json.dumps({"time": time, "level": record.levelname.lower(), "message": message, **fields})
        pairs = [
            f"{name}={value if _BARE.fullmatch(str(value)) else json.dumps(value)}" for name, value in fields.items()
        ]
        return " ".join([time, record.levelname, message if message.isprintable() else json.dumps(message), *pairs])


def configure(log_format: LogFormat, secrets: Secrets) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(log_format, secrets))
    # Libraries stay at WARNING: httpx would log each upstream URL, and a query may hold a key.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("replay_service").setLevel(logging.INFO)
