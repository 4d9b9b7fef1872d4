"""What is run against the service: sweeps, their reports and re-scoring, and the load generator."""
