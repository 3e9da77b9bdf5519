# Three convolutions and a linear head, for images of any size.
_target_: trainctl.models.SmallCNN
num_classes: null # null takes it from the data
in_channels: null # null takes it from the data
width: 16 # channels of the first convolution; the others have 2 and 4 times as many
dropout: 0.2 # before the head
