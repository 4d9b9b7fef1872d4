"""Logs to recordings: finding and reading them, the SQLite store that looks them up, and what `inspect` finds."""
