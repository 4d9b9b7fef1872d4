"""The pages on which a person reads the loaded recordings."""
