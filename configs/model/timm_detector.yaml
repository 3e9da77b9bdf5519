# A torchvision detector on a feature pyramid over any timm backbone.
_target_: trainctl.models.timm_detector
name: fcos # fcos | retinanet | faster_rcnn
backbone: mobilenetv3_large_100.ra_in1k # a timm model with features at strides 8, 16 and 32
num_classes: null # with the background; null takes it from the data
pretrained: true # download the backbone's weights
channels: 64 # the width of the pyramid and the heads, a multiple of 32
options: {} # further arguments for torchvision, such as {nms_thresh: 0.5}
