# The optimizer's rate throughout.
_target_: trainctl.optim.ConstantSchedule
warmup: 0dur # the rate first rises from 0 over this long
