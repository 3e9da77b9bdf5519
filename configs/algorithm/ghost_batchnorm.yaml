# Take BatchNorm statistics over small parts of a large batch.
_target_: trainctl.algorithms.GhostBatchNorm
ghost_batch_size: 32 # the most samples in a part
