# A torchvision detector on a feature pyramid over any timm backbone.
_target_: trainctl.models.timm_detector
name: faster_rcnn # faster_rcnn | fcos | retinanet
backbone: mobilenetv3_large_100.ra_in1k # a timm model with features at strides 8, 16 and 32
num_classes: null # with the background; null takes it from the data
pretrained: true # download the backbone's weights
channels: 64 # the width of the pyramid and the heads, a multiple of 32
options: {} # further arguments for torchvision, such as {box_detections_per_img: 300}
