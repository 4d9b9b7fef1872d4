"""Text to token pieces, pieces to deadlines, and the one scheduler that waits for them."""
