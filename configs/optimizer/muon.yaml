# Orthogonalized momentum for hidden matrices and filters, and AdamW for the rest.
_target_: trainctl.optim.Muon
lr: 0.003 # the peak, for both: Muon's update is scaled to the size of AdamW's
weight_decay: 0.01 # each step shrinks the weights by lr times this
momentum: 0.95 # the momentum factor of the orthogonalized update
nesterov: true # use Nesterov momentum
ns_steps: 5 # Newton-Schulz iterations per update
betas: [0.9, 0.95] # AdamW's decay of the mean and of the variance
eps: 1.0e-8 # added to AdamW's denominator
match_adamw: true # false leaves the orthogonal update unscaled, which takes a far higher rate
renormalize: false # rescale each matrix to the norm sqrt(rows) in every step, for layers ahead of a norm layer
companion: adamw # adamw | sgd, for what is not a hidden matrix
