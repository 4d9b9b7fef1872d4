"""Reads server-sent events from bytes as they arrive."""


class EventReader:
    def __init__(self) -> None:
        self._partial = bytearray()
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[str]:
        """The data of each event that `chunk` completes."""
        self._partial += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(bytes(line[5:]).removeprefix(b" ").removesuffix(b"\r"))
            elif not line.strip() and self._data:
                events.append(b"\n".join(self._data).decode(errors="replace"))
                self._data = []
        return events
