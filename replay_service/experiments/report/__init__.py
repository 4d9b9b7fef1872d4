"""The figures of a sweep or a journal, in words and as a page."""
