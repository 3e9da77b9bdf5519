# Cosine cycles, each starting again at the optimizer's rate.
_target_: trainctl.optim.WarmRestartsSchedule
warmup: 0dur # the rate first rises from 0 over this long
floor: 0.0 # the last rate of a cycle, as a share of the peak
period: 0.25dur # the length of the first cycle, with the warm-up
growth: 1.0 # each cycle is this many times as long as the one before
