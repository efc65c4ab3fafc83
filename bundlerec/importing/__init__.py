"""From a shop's own tables to a data set. DuckDB reads and joins them, spilling to disk as it must."""
