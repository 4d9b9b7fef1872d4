"""What differs between two sweeps, or between a sweep and recordings."""
