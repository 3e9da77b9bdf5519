# ResNet-20 for 32-pixel images.
_target_: trainctl.models.CifarResNet
num_classes: null # the number of outputs; null takes it from the data
in_channels: null # the channels of an image; null takes them from the data
depth: 20 # layers, 6n + 2
width: 16 # channels of the first stage
