"""What the readers of several agents share."""
