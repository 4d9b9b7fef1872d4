"""Our versioned JSONL, and one reader for each foreign log."""
