# Start every convolution and linear layer from Kaiming's normal distribution.
_target_: trainctl.algorithms.KaimingInit
mode: fan_in # fan_in keeps the variance of the activations, and fan_out that of the gradients
uniform_batchnorm: false # also draw BatchNorm's gains uniformly from 0 to 1
