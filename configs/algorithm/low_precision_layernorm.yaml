# Under mixed precision, train with LayerNorm in 16 bits too.
_target_: trainctl.algorithms.LowPrecisionLayerNorm
