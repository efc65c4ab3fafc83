# Matrix factorisation with the BPR loss.
defaults:
  - mfbpr_defaults

# A variant in your own config_dir starts with `defaults: [mfbpr, _self_]`, and then has lines such as:
#   negatives: 8
