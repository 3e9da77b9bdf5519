# Under mixed precision, train with GroupNorm in 16 bits too.
_target_: trainctl.algorithms.LowPrecisionGroupNorm
