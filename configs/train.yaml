# Every default value is written once, in the typed config beside its component, from where Hydra gets
# `bundlerec_defaults` and each `MODEL_defaults`. To see them all: bundlerec train model=MODEL --settings
defaults:
  - bundlerec_defaults
  - model: joint
  - layout: null
  - experiment: null
  - _self_
