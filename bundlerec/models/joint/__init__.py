"""The three models as heads on one set of tables."""
