# LightGCN on the graph of users and bundles.
defaults:
  - lightgcn_defaults

# A variant in your own config_dir starts with `defaults: [lightgcn, _self_]`, and then has lines such as:
#   layers: 3
