"""Runs an agent on every recorded task, at several concurrencies."""
