# The shallow CNN of the CIFAR-10 speed runs, for use with the algorithms whitening and identity_init.
_target_: trainctl.models.Airbench
num_classes: null # the number of outputs; null takes it from the data
in_channels: null # the channels of an image; null takes them from the data
widths: [64, 256, 256] # channels of each stage; each halves the sides
depths: [2, 2, 2] # convolutions in each stage
stem_kernel: 2 # the side of the patches that the first convolution sees
stem_stride: 1 # 2 leaves all later layers a quarter of the work
stem_padding: 0 # pixels of zeros around the image
stem_width: null # its filters; null is two for each value of a patch
first_kernel: 3 # the side of the next convolution; all later ones have 3
activation: gelu # gelu | relu
logit_scale: 1.0 # the logits are multiplied by this over the last width
