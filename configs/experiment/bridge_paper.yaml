# @package _global_
# BRIDGE's equations as printed: every target is a nearest-neighbour cluster, and the decoder cannot copy.
defaults:
  - bridge_authors

epochs: 100
model:
  instructions: clusters
  instruction_share: 1.0
  ordered_targets: true
  pointer: false
