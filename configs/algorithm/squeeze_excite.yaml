# Add channel attention after the wide convolutions.
_target_: trainctl.algorithms.SqueezeExcite
latent_channels: 64 # the gate's hidden width; below 1, a share of the channels
min_channels: 128 # convolutions with fewer inputs or outputs are left alone
