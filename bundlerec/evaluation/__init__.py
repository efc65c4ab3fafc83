"""Top-k and metrics."""
