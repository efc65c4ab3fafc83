# @package _global_
# As sharded, with less memory for activations and for the dense weights' optimizer.
parallel:
  tables: torchrec
  engine: deepspeed
  zero: 2
  precision: bf16
  accumulate: 2
