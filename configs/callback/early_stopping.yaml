# Stop when monitor.metric no longer improves.
_target_: trainctl.callbacks.EarlyStopping
patience: 3 # evaluations in a row without improvement
min_delta: 0.0 # a smaller gain is no improvement
