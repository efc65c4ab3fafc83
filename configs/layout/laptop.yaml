# @package _global_
# One process, with plain torch tensors. It needs neither TorchRec nor DeepSpeed.
parallel:
  tables: local
  engine: plain
