"""BRIDGE: a Transformer that generates bundles."""
