# ResNet-56 for 32-pixel images.
_target_: trainctl.models.CifarResNet
num_classes: null # null takes it from the data
in_channels: null # null takes it from the data
depth: 56 # layers, 6n + 2
width: 16 # channels of the first stage
