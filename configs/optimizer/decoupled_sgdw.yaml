# SGD whose weight decay does not depend on the size of the rate.
_target_: trainctl.optim.DecoupledSGDW
lr: 0.05 # the peak learning rate, which the scheduler multiplies
momentum: 0.9 # the momentum factor; 0 for none
nesterov: false # use Nesterov momentum
weight_decay: 1.0e-4 # the share of each weight removed per step at the peak rate
