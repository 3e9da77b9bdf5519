# The rate drops when monitor.metric stops improving.
_target_: trainctl.optim.PlateauSchedule
warmup: 0dur # the rate first rises from 0 over this long
patience: 3 # evaluations in a row without improvement that cause a drop
min_delta: 0.0 # a smaller gain does not count
gamma: 0.1 # each drop multiplies the rate by this
cooldown: 0 # evaluations after a drop that are not counted
floor: 0.0 # the least rate, as a share of the peak
