"""Hydra's YAML files."""
