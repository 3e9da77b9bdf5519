# Adam whose step for each tensor is scaled to that tensor's norm, for large batches.
_target_: trainctl.optim.LAMB
lr: 0.001 # the peak; a step's length as a share of the tensor's norm
betas: [0.9, 0.999] # decay of the mean and of the variance
eps: 1.0e-6 # added to the denominator
weight_decay: 0.01 # added to Adam's direction; a tensor without decay takes Adam's plain step
max_grad_norm: 1.0 # first clip the whole gradient to this norm; null is off
always_adapt: false # scale the steps of tensors without decay too
