# @package _global_
# BGCN's equations as printed, with the paper's width, batch and share of hard negatives.
defaults:
  - override /model: bgcn

epochs: 400
model:
  layers: 2
  normalisation: mean
  carry: false
  unit_length: false
  loss: bpr
  temperature: 1.0
  negatives: 1
  hard_share: 0.8
  lr: 0.003
  weight_decay: 1.0e-6
  decay_pairs: null
  patience: 10
