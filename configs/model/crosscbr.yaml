# CrossCBR: an item view and a bundle view, pulled together by a contrastive loss.
defaults:
  - crosscbr_defaults

# A variant in your own config_dir starts with `defaults: [crosscbr, _self_]`, and then has lines such as:
#   contrast_weight: 0.1
