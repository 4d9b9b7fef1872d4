"""The pages on which a person reads recordings, differences and reports."""
