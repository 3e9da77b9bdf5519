# The rate drops by a factor at regular intervals.
_target_: trainctl.optim.StepSchedule
warmup: 0dur # the rate first rises from 0 over this long
period: 0.3dur # between drops, counted from the start
gamma: 0.1 # each drop multiplies the rate by this
