# BGCN: graph propagation at the item level and at the bundle level. See also experiment/bgcn_*.yaml.
defaults:
  - bgcn_defaults

# A variant in your own config_dir starts with `defaults: [bgcn, _self_]`, and then has lines such as:
#   layers: 2               # rounds of propagation
#   graph: sampled          # sample neighbours, as on large data
#   hard_negatives: none    # skip the second phase
