# The default values, and the `model` group, come from the typed configs beside each component.
defaults:
  - bundlerec_defaults
  - model: joint
  - experiment: null
  - _self_
