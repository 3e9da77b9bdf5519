# Up to the optimizer's rate and down to almost 0, both along a cosine.
_target_: trainctl.optim.OneCycleSchedule
warmup: 0.3dur # when the peak is reached
initial: 0.04 # the first rate, as a share of the peak
floor: 4.0e-6 # the last rate, as a share of the peak
length: 1dur # when the floor is reached, counted from the start
cycle_momentum: false # move SGD's momentum or Adam's first beta against the rate, as torch's OneCycleLR does
base_momentum: 0.85 # the momentum at the rate's peak
max_momentum: 0.95 # the momentum at the start and at the end
