# Stochastic gradient descent with momentum.
_target_: torch.optim.SGD
lr: 0.05 # the peak learning rate, which the scheduler multiplies
momentum: 0.9 # the momentum factor; 0 for none
nesterov: false # use Nesterov momentum
weight_decay: 0.0 # added to the gradient
