"""Reading, storing and streaming data sets."""
