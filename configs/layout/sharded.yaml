# @package _global_
# TorchRec shards the tables by row, and DeepSpeed trains the dense weights. torchrun gets this unasked.
parallel:
  tables: torchrec
  engine: deepspeed
