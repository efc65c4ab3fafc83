# The share of a bundle's items that the user has. It has no settings, and does not train.
defaults:
  - overlap_defaults
