# Replace each large convolution and linear layer with two thin ones.
_target_: trainctl.algorithms.Factorize
factorize_convs: true # a convolution becomes one with fewer outputs, and a 1x1 after it
factorize_linears: true # a linear layer becomes two
min_channels: 256 # convolutions with fewer inputs or outputs are left alone
latent_channels: 0.25 # between the two; below 1, a share of the inputs or outputs, whichever are fewer
min_features: 256 # linear layers with fewer inputs or outputs are left alone
latent_features: 128 # between the two; below 1, a share likewise
