# Stochastic gradient descent with momentum.
_target_: torch.optim.SGD
lr: 0.05 # the peak; the scheduler multiplies it
momentum: 0.9 # 0 for none
nesterov: false # look ahead along the momentum
weight_decay: 0.0 # added to the gradient
