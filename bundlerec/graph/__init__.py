"""The sparse operator, and the graphs built on it."""
