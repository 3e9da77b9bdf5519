# Adam whose weight decay does not depend on the size of the rate.
_target_: trainctl.optim.DecoupledAdamW
lr: 0.001 # the peak learning rate, which the scheduler multiplies
betas: [0.9, 0.95] # decay of the mean and of the variance
eps: 1.0e-8 # added to the denominator
weight_decay: 1.0e-5 # the share of each weight removed per step at the peak rate
