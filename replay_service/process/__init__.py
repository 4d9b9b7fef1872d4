"""Starting and guarding child processes, for sweeps and tests."""
