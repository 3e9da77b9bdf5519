# Give each convolution's filters a mean of 0 and a variance of 1 in every forward pass.
_target_: trainctl.algorithms.WeightStandardization
n_last_layers_ignore: 0 # leave this many of the last convolutions alone, such as those with no norm layer after them
allow_pretrained: false # true starts from weights that were trained without it, and changes what they compute
