"""Where table rows live and who steps the dense weights.

One convention holds throughout: each rank's loss is scaled by the number of ranks, and every gradient is
averaged over them. That is what DeepSpeed and TorchRec both do unless told otherwise.
"""
