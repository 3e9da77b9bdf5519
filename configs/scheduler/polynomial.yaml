# A power curve from the optimizer's rate down to a floor.
_target_: trainctl.optim.PolynomialSchedule
warmup: 0.05dur # the rate first rises from 0 over this long
floor: 0.0 # the last rate, as a share of the peak
length: 1dur # when the floor is reached, counted from the start
power: 2.0 # 1 is a straight line; more falls faster at first
