# BRIDGE: a Transformer that reads a history and generates a bundle. See also experiment/bridge_*.yaml.
defaults:
  - bridge_defaults

# A variant in your own config_dir starts with `defaults: [bridge, _self_]`, and then has lines such as:
#   depth: 2        # blocks in the encoder and in the decoder
#   context: 48     # items of a history that the encoder reads
#   max_size: 32    # the longest bundle that it learns to write
