"""Runs the user's scorers over saved trials."""
