"""Models to compare with, one in each file."""
