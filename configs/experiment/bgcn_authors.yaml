# @package _global_
# The architecture of the BGCN authors' code, with uniform negatives only.
defaults:
  - override /model: bgcn

model:
  layers: 2
  normalisation: symmetric
  carry: true
  unit_length: true
  message_dropout: 0.3
  loss: bpr
  temperature: 1.0
  negatives: 1
  hard_negatives: none
  hard_share: 0.8
  lr: 0.003
  l2: 1.0e-7
  weight_decay: 0.0
  patience: 10
