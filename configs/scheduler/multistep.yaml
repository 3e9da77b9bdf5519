# The rate drops by a factor at the times that you list.
_target_: trainctl.optim.MultiStepSchedule
warmup: 0dur # the rate first rises from 0 over this long
milestones: [0.5dur, 0.75dur] # counted from the start, in any mix of units
gamma: 0.1 # each drop multiplies the rate by this
