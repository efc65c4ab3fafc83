# A user is the sum of their history, and a bundle the sum of its items. The fastest of the accurate models.
defaults:
  - pooled_defaults

# A variant in your own config_dir starts with `defaults: [pooled, _self_]`, and then has lines such as:
#   dim: 128          # wider tables
#   overlap: false    # a plain inner product, which `vectors` can export
