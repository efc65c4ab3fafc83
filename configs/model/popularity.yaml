# The best sellers, weighted towards the latest. It has no settings, and does not train.
defaults:
  - popularity_defaults
