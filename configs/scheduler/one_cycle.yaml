# Up to the optimizer's rate and down to almost 0, both along a cosine.
_target_: trainctl.optim.OneCycleSchedule
warmup: 0.3dur # when the peak is reached
initial: 0.04 # the first rate, as a share of the peak
floor: 4.0e-6 # the last rate, as a share of the peak
length: 1dur # when the floor is reached, counted from the start
