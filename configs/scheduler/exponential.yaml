# The rate shrinks by the same factor in every step.
_target_: trainctl.optim.ExponentialSchedule
warmup: 0dur # the rate first rises from 0 over this long
period: 1ep # the time that gamma is given for
gamma: 0.9 # each period after the warm-up multiplies the rate by this
