"""The player: an agent that only does what a recording's replies say, in a sandbox."""
