# Any timm image model, with or without its pretrained weights.
_target_: trainctl.models.timm_model
name: resnet18 # an architecture, one with a tag such as resnet50.a1_in1k, hf-hub:OWNER/NAME or local-dir:FOLDER
num_classes: null # the number of outputs; null takes it from the data
in_channels: null # the channels of an image; null takes them from the data
pretrained: false # download the weights, and take their preprocessing
options: {} # further arguments for timm, such as {drop_path_rate: 0.1}
