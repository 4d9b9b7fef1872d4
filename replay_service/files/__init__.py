"""Our own files with their format versions, and JSON records however they were saved."""
