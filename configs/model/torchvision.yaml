# Any torchvision classifier. model=resnet50 is short for model=torchvision model.name=resnet50.
_target_: trainctl.models.torchvision_model
name: resnet18 # see `trainctl list model`
num_classes: null # the number of outputs; null takes it from the data
in_channels: null # the channels of an image; null takes them from the data
stem: imagenet # imagenet | cifar, a 3x3 convolution with no stride or pooling, for a ResNet on small images
pretrained: false # true downloads ImageNet weights and takes their preprocessing; or their name, such as IMAGENET1K_V1
options: {} # further arguments for torchvision, such as {dropout: 0.5}
