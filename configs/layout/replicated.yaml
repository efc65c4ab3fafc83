# @package _global_
# A copy of the tables on every rank. Quicker than sharding while the tables are small.
parallel:
  tables: replicated
  engine: deepspeed
