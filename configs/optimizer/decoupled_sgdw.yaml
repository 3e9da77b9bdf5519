# SGD whose weight decay does not depend on the size of the rate.
_target_: trainctl.optim.DecoupledSGDW
lr: 0.05 # the peak; the scheduler multiplies it
momentum: 0.9 # 0 for none
nesterov: false # look ahead along the momentum
weight_decay: 1.0e-4 # the share of each weight removed per step at the peak rate
