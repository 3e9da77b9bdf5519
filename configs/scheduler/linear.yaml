# A straight line from the optimizer's rate down to a floor.
_target_: trainctl.optim.LinearSchedule
warmup: 0.05dur # the rate first rises over this long
floor: 0.0 # the last rate, as a share of the peak
length: 1dur # when the floor is reached, counted from the start
initial: 0.0 # the warm-up's first rate, as a share of the peak
interval: null # change the rate only this often, such as 1ep; null is every step
decay_from: peak # peak | start, where the warm-up takes the place of the decay's first part, as in timm
