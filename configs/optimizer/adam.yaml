# Adam, with any weight decay added to the gradient.
_target_: torch.optim.Adam
lr: 0.001 # the peak learning rate, which the scheduler multiplies
betas: [0.9, 0.999] # decay of the mean and of the variance
eps: 1.0e-8 # added to the denominator
weight_decay: 0.0 # added to the gradient
