"""Folders to recordings: finding and loading logs, the index, the turns on disk, and what `inspect` finds."""
