# Adam with decoupled weight decay.
_target_: torch.optim.AdamW
lr: 0.003 # the peak learning rate, which the scheduler multiplies
betas: [0.9, 0.999] # decay of the mean and of the variance
eps: 1.0e-8 # added to the denominator
weight_decay: 0.01 # each step shrinks the weights by lr times this
