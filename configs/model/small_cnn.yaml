# Three convolutions and a linear head, for images of any size.
_target_: trainctl.models.SmallCNN
num_classes: null # the number of outputs; null takes it from the data
in_channels: null # the channels of an image; null takes them from the data
width: 16 # channels of the first convolution; the others have 2 and 4 times as many
dropout: 0.2 # the dropout rate before the head
