# Start the output layer's bias at -ln(classes), for binary cross-entropy.
_target_: trainctl.algorithms.HeadBiasInit
